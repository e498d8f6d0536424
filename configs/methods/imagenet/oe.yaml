# The ImageNet-LT recipe. It goes after methods/oe.
model:
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-5, schedule: step}
  aux_pool: null
data:
  batch_size: 256
trainer:
  max_epochs: 100
