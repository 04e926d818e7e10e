# A masked autoencoder on 32-pixel photos, in minutes on a CPU. Give --data.
encoder: timm:vit_tiny_patch16_224
encoder_args:
  patch_size: 4
  depth: 4
  global_pool: avg
  fc_norm: false
image_size: 32
batch_size: 128
epochs: 10
method:
  name: masked
  decoder_depth: 1
  decoder_width: 96
optimizer:
  lr: 0.0025
