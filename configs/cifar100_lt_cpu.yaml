# PC-ERM on CIFAR-100-LT for people with no GPU: a narrow network, and smaller images at first.
data:
  train: cifar100:train
  val: leftover  # training images that the long-tailed split leaves out
  test: cifar100:test
  imbalance: 100
  batch_size: 128
  ood:  # all download without an account
    cifar10: {path: "cifar10:test", group: near}
    svhn: {path: svhn, group: far}
    textures: {path: textures, group: far}
    places365: {path: places365, group: far}
  ood_val:  # read only for --tune and --every_n_epochs
    mnist: {path: mnist, limit: 1000}
model:
  backbone: narrow
  early_size: 20
  optimizer: {name: muon, lr: 0.03, weight_decay: 0.2, schedule: linear}
  augment: {trivial: 0.3}
trainer:
  max_epochs: 60
