# The ImageNet-LT recipe. It goes after methods/eat or methods/eat_no_oe.
model:
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-5, schedule: constant}
  stage2_share: 0.0164
  stage2_lr_factor: 0.1
data:
  batch_size: 64
trainer:
  max_epochs: 61
