# solo-learn's ImageNet-100 settings, for which it reports an online probe of 77.6%. For GPUs.
# Not reproduced here. Give --data.
encoder: resnet18
stem: standard
image_size: 224
batch_size: 256
epochs: 400
method:
  name: simclr
  temperature: 0.2
  hidden_dim: 4096
  output_dim: 512
optimizer:
  name: lars
  lr: 0.3
  trust: 0.02
  clip_trust: true
  weight_decay: 1.0e-4
  warmup: 0.025
views:
  crop_scale: [0.08, 1.0]
  jitter_strength: 1.0
  blur: 0.5
