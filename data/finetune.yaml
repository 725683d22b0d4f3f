training:
  optimizer: AdamW
  learning_rate: 2e-3
  head_lr: 4e-3
  layer_decay: 0.75
  weight_decay: 0.05
  betas: [0.9, 0.999]
  no_weight_decay: true  # none for biases and norms

  lr_scheduler: cosine
  epochs: 12
  warmup_epochs: 1.5
  min_lr: 1e-5
