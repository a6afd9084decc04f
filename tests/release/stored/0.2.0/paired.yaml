task: {_name: paired, data: data, manifest: pairs.jsonl, batch_size: 2, fields: [audio, text, label]}
