# Linear maps and squared error, which reach PCA's solution. Give --data.
encoder: linear
encoder_args:
  width: 16
max_steps: 3000
method:
  name: autoencoder
  code_dim: null
  decoder: linear
optimizer:
  lr: 0.03
  lr_scaling: none
  weight_decay: 0.0
views:
  enabled: false
trainer:
  precision: 32-true
