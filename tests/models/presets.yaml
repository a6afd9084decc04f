# Every key of these presets, as 0.1.0 resolved it.
base:
  _name: data2vec_multi
  embed_dim: 768
  depth: 12
  num_heads: 12
  mlp_ratio: 4.0
  norm_eps: 1.0e-05
  encoder_dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.0
  post_mlp_drop: 0.1
  layerdrop: 0.0
  seed: null
  preset: base
  clone_batch: 8
  average_top_k_layers: null
  ema_decay: 0.9998
  ema_end_decay: 0.99999
  ema_anneal_end_step: 100000
  ema_encoder_only: false
  min_target_var: 0.1
  collapse_patience: 3
  collapse_grace_updates: 0
  supported_modalities: []
  modalities:
    audio:
      _name: audio
      mask_prob: 0.5
      mask_length: 5
      mask_prob_adjust: 0.05
      inverse_mask: false
      mask_method: blocks
      mask_noise_std: 0.01
      clone_batch: null
      average_top_k_layers: 8
      instance_norm_target_layer: true
      layer_norm_target_layer: false
      layer_norm_targets: false
      instance_norm_targets: false
      loss_beta: 0.0
      loss_scale: null
      cls_loss: 0.0
      num_extra_tokens: 0
      init_extra_token_zero: false
      ema_local_encoder: false
      prenet_depth: 0
      prenet_dropout: 0.1
      prenet_layerdrop: 0.0
      use_alibi_encoder: true
      learned_alibi_scale: true
      learned_alibi_scale_per_head: true
      decoder: {decoder_dim: 384, decoder_groups: 16, decoder_kernel: 7, decoder_layers: 4, decoder_residual: true,
        input_dropout: 0.1, projection_layers: 1, projection_ratio: 2.0}
      feature_encoder_spec: '[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512, 2, 2)] * 2'
      conv_pos_depth: 5
      conv_pos_width: 95
      conv_pos_groups: 16
    image:
      _name: image
      mask_prob: 0.8
      mask_length: 3
      mask_prob_adjust: 0.07
      inverse_mask: true
      mask_method: blocks
      mask_noise_std: 0.01
      clone_batch: 16
      average_top_k_layers: 10
      instance_norm_target_layer: true
      layer_norm_target_layer: false
      layer_norm_targets: true
      instance_norm_targets: false
      loss_beta: 0.0
      loss_scale: null
      cls_loss: 0.01
      num_extra_tokens: 1
      init_extra_token_zero: false
      ema_local_encoder: true
      prenet_depth: 0
      prenet_dropout: 0.0
      prenet_layerdrop: 0.0
      use_alibi_encoder: false
      learned_alibi_scale: false
      learned_alibi_scale_per_head: true
      decoder: {decoder_dim: 768, decoder_groups: 16, decoder_kernel: 3, decoder_layers: 6, decoder_residual: true,
        input_dropout: 0.0, projection_layers: 1, projection_ratio: 2.0}
      patch_size: 16
      embed_dim: null
      input_size: null
    text:
      _name: text
      mask_prob: 0.48
      mask_length: 1
      mask_prob_adjust: 0.0
      inverse_mask: false
      mask_method: blocks
      mask_noise_std: 0.01
      clone_batch: null
      average_top_k_layers: null
      instance_norm_target_layer: true
      layer_norm_target_layer: false
      layer_norm_targets: false
      instance_norm_targets: false
      loss_beta: 0.0
      loss_scale: 1.0
      cls_loss: 0.0
      num_extra_tokens: 0
      init_extra_token_zero: false
      ema_local_encoder: false
      prenet_depth: 0
      prenet_dropout: 0.0
      prenet_layerdrop: 0.0
      use_alibi_encoder: false
      learned_alibi_scale: false
      learned_alibi_scale_per_head: true
      decoder: {decoder_dim: 768, decoder_groups: 1, decoder_kernel: 9, decoder_layers: 5, decoder_residual: false,
        input_dropout: 0.1, projection_layers: 2, projection_ratio: 2.0}
      dropout: 0.1
      vocab_size: null
      dictionary_fingerprint: null
      max_source_positions: null
large:
  _name: data2vec_multi
  embed_dim: 1024
  depth: 24
  num_heads: 16
  mlp_ratio: 4.0
  norm_eps: 1.0e-05
  encoder_dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.0
  post_mlp_drop: 0.1
  layerdrop: 0.0
  seed: null
  preset: large
  clone_batch: 8
  average_top_k_layers: null
  ema_decay: 0.9998
  ema_end_decay: 0.99999
  ema_anneal_end_step: 100000
  ema_encoder_only: false
  min_target_var: 0.1
  collapse_patience: 3
  collapse_grace_updates: 0
  supported_modalities: []
  modalities:
    audio:
      _name: audio
      mask_prob: 0.55
      mask_length: 5
      mask_prob_adjust: 0.1
      inverse_mask: false
      mask_method: blocks
      mask_noise_std: 0.01
      clone_batch: 12
      average_top_k_layers: 16
      instance_norm_target_layer: true
      layer_norm_target_layer: false
      layer_norm_targets: false
      instance_norm_targets: false
      loss_beta: 0.0
      loss_scale: null
      cls_loss: 0.0
      num_extra_tokens: 0
      init_extra_token_zero: false
      ema_local_encoder: false
      prenet_depth: 0
      prenet_dropout: 0.1
      prenet_layerdrop: 0.0
      use_alibi_encoder: true
      learned_alibi_scale: true
      learned_alibi_scale_per_head: true
      decoder: {decoder_dim: 768, decoder_groups: 16, decoder_kernel: 7, decoder_layers: 4, decoder_residual: true,
        input_dropout: 0.1, projection_layers: 1, projection_ratio: 2.0}
      feature_encoder_spec: '[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512, 2, 2)] * 2'
      conv_pos_depth: 5
      conv_pos_width: 95
      conv_pos_groups: 16
    image:
      _name: image
      mask_prob: 0.75
      mask_length: 3
      mask_prob_adjust: 0.1
      inverse_mask: true
      mask_method: blocks
      mask_noise_std: 0.01
      clone_batch: 16
      average_top_k_layers: 18
      instance_norm_target_layer: true
      layer_norm_target_layer: false
      layer_norm_targets: true
      instance_norm_targets: false
      loss_beta: 0.0
      loss_scale: null
      cls_loss: 0.01
      num_extra_tokens: 1
      init_extra_token_zero: false
      ema_local_encoder: true
      prenet_depth: 0
      prenet_dropout: 0.0
      prenet_layerdrop: 0.0
      use_alibi_encoder: false
      learned_alibi_scale: false
      learned_alibi_scale_per_head: true
      decoder: {decoder_dim: 1024, decoder_groups: 16, decoder_kernel: 5, decoder_layers: 3, decoder_residual: true,
        input_dropout: 0.0, projection_layers: 1, projection_ratio: 2.0}
      patch_size: 16
      embed_dim: null
      input_size: null
    text:
      _name: text
      mask_prob: 0.5
      mask_length: 1
      mask_prob_adjust: 0.0
      inverse_mask: false
      mask_method: blocks
      mask_noise_std: 0.01
      clone_batch: null
      average_top_k_layers: null
      instance_norm_target_layer: false
      layer_norm_target_layer: true
      layer_norm_targets: false
      instance_norm_targets: true
      loss_beta: 0.0
      loss_scale: 1.0
      cls_loss: 0.0
      num_extra_tokens: 0
      init_extra_token_zero: false
      ema_local_encoder: false
      prenet_depth: 0
      prenet_dropout: 0.0
      prenet_layerdrop: 0.0
      use_alibi_encoder: false
      learned_alibi_scale: false
      learned_alibi_scale_per_head: true
      decoder: {decoder_dim: 768, decoder_groups: 1, decoder_kernel: 9, decoder_layers: 5, decoder_residual: false,
        input_dropout: 0.1, projection_layers: 2, projection_ratio: 2.0}
      dropout: 0.1
      vocab_size: null
      dictionary_fingerprint: null
      max_source_positions: null
