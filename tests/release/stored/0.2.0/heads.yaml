task:
  _name: multimodal_pretraining
  extra:
    letters: {_name: audio_finetuning, data: data, manifest: pairs.jsonl, batch_size: 2}
    classes: {_name: mae_image_pretraining, data: data/image, input_size: 8, batch_size: 2,
      criterion: cross_entropy}
    captions: {_name: paired, data: data, manifest: pairs.jsonl, batch_size: 2, fields: {image: {input_size: 8}, text: {}},
      criterion: {_name: contrastive, embed_dim: 4}}
model:
  embed_dim: 16
  depth: 1
  num_heads: 1
  mlp_ratio: 2
  min_target_var: 0
  modalities:
    audio:
      feature_encoder_spec: "[(4, 64, 64, 'mel'), (4, 2, 2)]"
      conv_pos_depth: 1
      conv_pos_width: 3
      conv_pos_groups: 1
      mask_length: 2
      decoder: &decoder {decoder_dim: 4, decoder_groups: 1, decoder_layers: 1}
    image: {patch_size: 2, mask_length: 1, decoder: *decoder}
    text: {decoder: *decoder}
common: {cpu: true}
optimization: {max_update: 9, lr: [0.001]}
