# The ImageNet-LT recipe. It goes after methods/cocl or methods/cocl_no_oe.
model:
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-5, schedule: cosine}
  aux_weight: 0.02
  tail_weight: 0.01
  head_weight: 0.01
data:
  batch_size: 128
trainer:
  max_epochs: 100
