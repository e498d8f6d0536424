# RotMix on CIFAR-100-LT for people with no GPU: a narrow network, and smaller images at first.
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
  class_path: ltood.methods.RotMix
  init_args:
    backbone: narrow
    early_size: 24
    # More decay on the head shrinks the rare classes' weights, and their accuracy with them.
    optimizer: {name: muon, lr: 0.05, weight_decay: 0.22, momentum: 0.8, schedule: linear, rest_lr: 0.08, rest_weight_decay: 5.0e-4}
    augment: {trivial: 0.5}
    mirror: true
trainer:
  max_epochs: 66
