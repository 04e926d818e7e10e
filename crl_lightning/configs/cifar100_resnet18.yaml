# solo-learn's CIFAR-100 settings, for which it reports a linear probe of 65.8%. For a GPU.
# Not reproduced here. Give --data.
encoder: resnet18
stem: small
image_size: 32
batch_size: 256
epochs: 1000
method:
  name: simclr
  temperature: 0.2
  hidden_dim: 2048
  output_dim: 256
optimizer:
  name: lars
  lr: 0.4
  trust: 0.02
  clip_trust: true
  weight_decay: 1.0e-4
  warmup: 0.01
views:
  crop_scale: [0.08, 1.0]
  jitter_strength: 1.0
  blur: 0.5
