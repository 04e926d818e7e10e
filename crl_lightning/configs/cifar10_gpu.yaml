# CIFAR-10, or any set of 32-pixel photos, in minutes on one large GPU. Give --data.
encoder: resnet18
stem: small
image_size: 32
batch_size: 512
epochs: 150
method:
  name: simclr
  temperature: 0.5
  hidden_dim: 2048
optimizer:
  name: muon
  lr: 0.025
  weight_decay: 0.02
  warmup: 0.02
views:
  crop_scale: [0.2, 1.0]
trainer:
  compile: true
  log_every_n_steps: 50
