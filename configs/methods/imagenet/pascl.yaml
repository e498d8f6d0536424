# The ImageNet-LT recipe. It goes after methods/pascl or methods/pascl_no_oe.
model:
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-5, schedule: step}
  aux_pool: null
  stage2_share: 0.0291
  stage2_lr_factor: 0.1
data:
  batch_size: 256
trainer:
  max_epochs: 103
