# PC-ERM on ltood's ImageNet-100-LT (the HPM paper does not give its split; see docs/data.md).
# Set data.root to an ILSVRC 2012 folder, with train/ and val/.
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
  backbone: resnet50
  image_size: 224
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4}
  augment: {crop: resized, trivial: 0.4}
trainer:
  devices: auto  # every GPU of the node
  max_epochs: 200
