# MiSLAS, with its CIFAR-100-LT recipe. Its authors use `model.backbone: resnet32`.
model:
  class_path: ltood.methods.MiSLAS
  init_args:
    optimizer:
      name: heavy_ball
      lr: 0.1
      weight_decay: 2.0e-4
      warmup: 0.025  # 5 epochs
      schedule: step
      milestones: [0.8, 0.9]  # of the first stage
    augment: {trivial: 0, padding: black}
    zero_init: false
data:
  batch_size: 128
trainer:
  max_epochs: 210  # 200, then 10 of the second stage
