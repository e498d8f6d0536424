# PC-ERM on ImageNet-100-LT at 64 pixels for a machine with no GPU: a narrow network, and smaller images at first.
data:
  root: data/imagenet
  train: imagenet100_lt:train
  val: imagenet100_lt:val
  test: imagenet100_lt:test
  imbalance: null  # already long-tailed
  batch_size: 256
  ood:
    held_out: {path: "imagenet100_lt:ood", group: near}
  ood_val:
    held_out: imagenet100_lt:ood_val
  aux: imagenet100_lt:aux
model:
  backbone: narrow
  backbone_args: {widths: [32, 64, 128, 320]}
  image_size: 64
  early_size: 32
  optimizer: {name: muon, lr: 0.01, weight_decay: 0.55, schedule: linear, rest_lr: 0.025, rest_weight_decay: 5.0e-4}
  augment: {trivial: 0.5}
trainer:
  max_epochs: 17
