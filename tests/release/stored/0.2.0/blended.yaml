task: {_name: masked_lm, tokens_per_sample: 12, batch_size: 3, corpora: {first: {data: data/text.txt, weight: 3}, second: {data: data/more.txt, weight: 1}}}
