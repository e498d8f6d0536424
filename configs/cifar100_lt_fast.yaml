# RotMix on CIFAR-100-LT for the highest LES on one large GPU: a wider narrow network, and nothing slow to start.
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
    backbone_args: {widths: [128, 256, 384]}
    rotated: 0.25
    early_size: 24
    early_share: 0.5
    optimizer: {name: muon, lr: 0.05, weight_decay: 0.25, momentum: 0.8, schedule: linear, rest_lr: 0.07, rest_weight_decay: 1.0e-3}
    augment: {trivial: 0.5}
    mirror: true
trainer:
  max_epochs: 96
  benchmark: false  # cuDNN's search for kernels takes longer than it saves
  check_val_every_n_epoch: 15
