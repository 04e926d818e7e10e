# BYOL on CIFAR-10, or any set of 32-pixel photos, in minutes on a CPU. Give --data.
encoder: whitened_cnn
image_size: 32
batch_size: 128
epochs: 4
method:
  name: byol
  momentum: 0.95
  hidden_dim: 512
  output_dim: 128
optimizer:
  name: muon
  warmup: 0.05
views:
  size: 20
