# The ENCORE paper's setting: balanced CIFAR-10, RepVGG-A2, plain cross-entropy.
# Every training image is used, so there is no val, and half of the test set calibrates the thresholds.
data:
  train: cifar10:train
  test: cifar10:test
  imbalance: null
  batch_size: 256
  ood:  # all download without an account
    cifar100: {path: "cifar100:test", group: near}
    svhn: {path: svhn, group: far}
    textures: {path: textures, group: far}
    places365: {path: places365, group: far}
model:
  backbone: repvgg_a2
  stem: cifar
  tau: 0
  optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4, warmup: 0, final_lr: 1.0e-6}
  augment: {trivial: 0}
trainer:
  max_epochs: 200
detectors: [encore, knn, vim, energy, hpm, fusion]
