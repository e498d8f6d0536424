# LDAM-DRW, with its CIFAR recipe. Its authors use `model.backbone: resnet32`.
model:
  class_path: ltood.methods.LDAMDRW
  init_args:
    optimizer:
      name: heavy_ball
      lr: 0.1
      weight_decay: 2.0e-4
      warmup: 0.025  # 5 epochs
      schedule: step
      milestones: [0.8, 0.8, 0.9, 0.9]  # a hundredth after 160 epochs, and again after 180
    augment: {trivial: 0, padding: black}
    zero_init: false
data:
  batch_size: 128
trainer:
  max_epochs: 200
