# BCL, for CIFAR. Its authors use `model.backbone: resnet32`, and released no CIFAR script; see docs/methods.md.
model:
  class_path: ltood.methods.BCL
  init_args:
    optimizer:
      name: heavy_ball
      lr: 0.15
      weight_decay: 5.0e-4
      warmup: 0.025  # 5 epochs
      schedule: step
      milestones: [0.8, 0.9]  # after 160 and 180 epochs
    augment: {trivial: 0.4, cutout: 0.5, padding: black}
    zero_init: false
data:
  batch_size: 256
trainer:
  max_epochs: 200
