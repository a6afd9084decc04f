task: {_name: language_modeling, data: data/text.txt, sampler: pack, sample_break_mode: eos, tokens_per_sample: 16, batch_size: 2}
