# SimCLR's ImageNet settings, for which VISSL reports a linear probe of 64.4%. For many GPUs.
# Not reproduced here. Give --data.
encoder: resnet50
stem: standard
image_size: 224
batch_size: 4096
epochs: 100
method:
  name: simclr
  temperature: 0.1
  hidden_dim: 2048
optimizer:
  name: lars
  lr: 1.2 # 4.8 at this batch
  lr_scaling: sqrt
  weight_decay: 1.0e-6
  warmup: 0.1
views:
  crop_scale: [0.08, 1.0]
  jitter_strength: 1.0
  blur: 0.5
