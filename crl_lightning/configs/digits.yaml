# What `crl pretrain` runs when it is given no data. Flips and colour do not suit digits.
data: sklearn:digits
encoder: small_cnn
image_size: 16
epochs: 150
method:
  temperature: 0.5
views:
  crop_scale: [0.6, 1.0]
  crop_ratio: [0.6, 1.6]
  flip: 0.0
  jitter: 0.0
  grayscale: 0.0
  blur: 0.0
  rotation: 20.0
  shift: 0.08
  zoom: [0.8, 1.2]
  gamma: [0.5, 2.0]
  noise: 0.15
