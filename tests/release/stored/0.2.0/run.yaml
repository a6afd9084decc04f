task:
  _name: multimodal_pretraining
  audio: {data: data/audio, batch_size: 2, echo: 2}
  image: {data: data/image, input_size: 8, batch_size: 2}
  text: {data: data/text.txt, tokens_per_sample: 12, batch_size: 2}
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
common: {log_interval: 1, cpu: true}
optimization: {max_update: 4, lr: [0.01]}
lr_scheduler: {max_update: 8}
checkpoint: {save_dir: run}
