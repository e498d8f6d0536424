# SC-OOD for cifar100, the suite of the five long-tailed baselines. data.root is SC-OOD's data folder.
# Listed images with an sc_label of 0 or more count as in-distribution for their set.
data:
  root: data
  train: cifar100:train
  val: leftover
  test: cifar100:test
  imbalance: 100
  ood:
    texture: {path: imglist/benchmark_cifar100/test_texture.txt, images: images}
    svhn: {path: imglist/benchmark_cifar100/test_svhn.txt, images: images}
    cifar10: {path: imglist/benchmark_cifar100/test_cifar10.txt, images: images}
    tin: {path: imglist/benchmark_cifar100/test_tin.txt, images: images}
    lsun: {path: imglist/benchmark_cifar100/test_lsun.txt, images: images}
    places365: {path: imglist/benchmark_cifar100/test_places365.txt, images: images}
  ood_val: {}
