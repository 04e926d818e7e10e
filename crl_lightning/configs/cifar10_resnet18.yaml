# The CIFAR-10 settings published with SimCLR, for a GPU. Not reproduced here. Give --data.
encoder: resnet18
stem: small
image_size: 32
batch_size: 512
epochs: 1000
method:
  name: simclr
  temperature: 0.5
optimizer:
  name: lars
  lr: 1.0
  weight_decay: 1.0e-4
  warmup: 0.01
views:
  crop_scale: [0.08, 1.0]
  jitter_strength: 0.5
  blur: 0.0
