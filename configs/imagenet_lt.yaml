# PC-ERM on all of ImageNet-LT. data.root holds ILSVRC 2012's train/ and val/, the ImageNet-LT lists,
# and the two ImageNet-10k folders that PASCL's instructions build.
data:
  root: data/imagenet
  train: imagenet_lt:train
  val: imagenet_lt:val
  test: imagenet_lt:test
  imbalance: null  # already long-tailed
  batch_size: 256
  ood:
    imagenet_1k_ood: imagenet_ood_test_1k
  aux: imagenet_extra_1k
model:
  backbone: resnet50
  image_size: 224
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4}
  augment: {crop: resized, trivial: 0.4}
trainer:
  devices: auto  # every GPU of the node
  max_epochs: 100
