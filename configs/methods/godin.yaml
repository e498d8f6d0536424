# Generalized ODIN, with OpenOOD's CIFAR recipe for cross-entropy.
model:
  class_path: ltood.methods.GODIN
  init_args:
    optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4, schedule: cosine, warmup: 0}
    augment: {trivial: 0, padding: black}
    zero_init: false
data:
  batch_size: 128
trainer:
  max_epochs: 100
