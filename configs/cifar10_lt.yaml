# PC-ERM on CIFAR-10-LT at the HPM paper's size: ResNet-18, 200 epochs. The paper names no optimiser.
data:
  train: cifar10:train
  val: leftover  # training images that the long-tailed split leaves out
  test: cifar10:test
  imbalance: 100
  batch_size: 256
  ood:  # all download without an account
    cifar100: {path: "cifar100:test", group: near}
    svhn: {path: svhn, group: far}
    textures: {path: textures, group: far}
    places365: {path: places365, group: far}
  ood_val:  # chooses the default detector, and serves --tune and --every_n_epochs
    mnist: {path: mnist, limit: 1000}
model:
  backbone: resnet18
  optimizer: {name: muon, lr: 0.02, weight_decay: 0.2, rest_lr: 0.2}
  augment: {trivial: 0.5}
trainer:
  max_epochs: 200
