# GLMC, with its recipe for CIFAR at imbalance 100.
# Its authors use `model.backbone: resnet32` with `model.backbone_args: {widths: [64, 128, 256]}`.
model:
  class_path: ltood.methods.GLMC
  init_args:
    optimizer: {name: heavy_ball, lr: 0.01, weight_decay: 5.0e-3, schedule: cosine, warmup: 0}
    augment: {trivial: 0, padding: black}
    zero_init: false
data:
  batch_size: 64
trainer:
  max_epochs: 200
