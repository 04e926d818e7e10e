# Arora et al.'s CIFAR-100 experiment, in under 15 minutes on 2 cores. Give --data.
# Positives are drawn from the anchor's class, so this uses the labels.
encoder: small_cnn
image_size: 32
batch_size: 256
epochs: 32
method:
  name: latent_class
  temperature: 0.1
views:
  crop_scale: [0.6, 1.0]
  jitter: 0.0
  grayscale: 0.0
