# CIFAR-10, or any set of 32-pixel photos, in minutes on a CPU. Give --data.
encoder: whitened_cnn
image_size: 32
batch_size: 256
epochs: 20
method:
  name: simclr
  temperature: 0.2
optimizer:
  name: muon
  warmup: 0.05
views:
  size: 24
