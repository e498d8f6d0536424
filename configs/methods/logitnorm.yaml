# LogitNorm, with OpenOOD's CIFAR recipe for cross-entropy.
model:
  class_path: ltood.methods.LogitNorm
  init_args:
    optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4, schedule: cosine, warmup: 0}
    augment: {trivial: 0}
data:
  batch_size: 128
trainer:
  max_epochs: 100
