# What `crl pretrain` runs when it is given no data. Flips and colour do not suit digits.
data: sklearn:digits
encoder: small_cnn
image_size: 16
epochs: 150
views:
  crop_scale: [1.0, 1.0]
  crop_ratio: [1.0, 1.0]
  flip: 0.0
  jitter: 0.0
  grayscale: 0.0
  blur: 0.0
  rotation: 20.0
  shift: 0.12
  zoom: [0.8, 1.2]
  gamma: [0.5, 2.0]
  noise: 0.1
