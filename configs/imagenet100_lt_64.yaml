# PC-ERM with ResNet-18 on ImageNet-100-LT at 64 pixels, for one GPU. A data config of such images can replace its sets.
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
  backbone: resnet18
  image_size: 64
  early_size: 48
  optimizer: {name: muon, lr: 0.02, weight_decay: 0.2, rest_lr: 0.2}
  augment: {trivial: 0.5}
trainer:
  max_epochs: 200
