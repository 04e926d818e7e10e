# A convolutional denoising autoencoder on 32-pixel photos, in minutes on a CPU. Give --data.
encoder: small_cnn
image_size: 32
batch_size: 64
epochs: 20
method:
  name: autoencoder
  code_dim: null
  noise: 0.5
optimizer:
  lr: 0.008
