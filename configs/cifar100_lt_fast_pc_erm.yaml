# Plain PC-ERM on CIFAR-100-LT with ResNet-18, in few, large steps on one GPU.
data:
  train: cifar100:train
  val: leftover  # training images that the long-tailed split leaves out
  test: cifar100:test
  imbalance: 100
  batch_size: 512
  ood:  # all download without an account
    cifar10: {path: "cifar10:test", group: near}
    svhn: {path: svhn, group: far}
    textures: {path: textures, group: far}
    places365: {path: places365, group: far}
  ood_val:  # chooses the default detector, and serves --tune and --every_n_epochs
    mnist: {path: mnist, limit: 1000}
model:
  backbone: resnet18
  optimizer: {name: muon, lr: 0.04, weight_decay: 0.25, schedule: linear, rest_lr: 0.2}
  augment: {trivial: 0.4}
trainer:
  max_epochs: 64
