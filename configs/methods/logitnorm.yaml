# LogitNorm, with OpenOOD's CIFAR recipe for cross-entropy.
# The warm-up is ltood's: the gradient of this loss is largest while the logits are short, and wrecks a short run.
model:
  class_path: ltood.methods.LogitNorm
  init_args:
    optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4, schedule: cosine, warmup: 0.03}
    augment: {trivial: 0, padding: black}
    zero_init: false
data:
  batch_size: 128
trainer:
  max_epochs: 100
