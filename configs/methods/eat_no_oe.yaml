# EAT, with its CIFAR recipe, less everything that touches auxiliary images.
model:
  class_path: ltood.methods.EAT
  init_args:
    use_aux: false
    optimizer: {name: adam, lr: 1.0e-3, weight_decay: 5.0e-4, schedule: cosine, warmup: 0}
    augment: {trivial: 0, jitter: 0.8, greyscale: 0.2, padding: black}
    zero_init: false
data:
  batch_size: 128
trainer:
  max_epochs: 190  # 180, then 10 of the second stage
