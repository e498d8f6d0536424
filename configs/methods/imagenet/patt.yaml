# The ImageNet-LT recipe. It goes after methods/patt or methods/patt_no_oe.
model:
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-5, schedule: step}
  aux_weight: 0.02
  epsilon: 0.7
data:
  batch_size: 32
trainer:
  max_epochs: 100
