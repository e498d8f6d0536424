# The ENCORE paper's setting: balanced CIFAR-10, RepVGG-A2, plain cross-entropy.
# Every training image is used, so there is no val, and half of the test set calibrates the thresholds.
# The paper's sets are OpenOOD's. These are their sources, less Tiny ImageNet, which ltood cannot download. For OpenOOD's
# own lists, with Tiny ImageNet, add: --config suites/openood_cifar10 --data.root FOLDER
data:
  train: cifar10:train
  test: cifar10:test
  imbalance: null
  batch_size: 256
  ood:  # all download without an account
    cifar100: {path: "cifar100:test", group: near}
    mnist: {path: mnist, group: far}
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
# ENCORE and the scores that its paper names, then HPM and ltood's own. As in OpenOOD, ASH is ash_b and Mahalanobis is
# mds. G-ODIN and LogitNorm change the training: see methods/godin and methods/logitnorm.
detectors: [encore, msp, max_logit, energy, gen, gradnorm, odin, openmax, gram, mds, rmds, knn, react, ash_b, scale, dice,
  vim, neco, cop, corp, fdbd, dml, hpm, fusion]
