# SC-OOD for cifar10, the suite of the five long-tailed baselines. data.root is SC-OOD's data folder.
# Listed images with an sc_label of 0 or more count as in-distribution for their set.
data:
  root: data
  train: cifar10:train
  val: leftover
  test: cifar10:test
  imbalance: 100
  ood:
    texture: {path: imglist/benchmark_cifar10/test_texture.txt, images: images}
    svhn: {path: imglist/benchmark_cifar10/test_svhn.txt, images: images}
    cifar100: {path: imglist/benchmark_cifar10/test_cifar100.txt, images: images}
    tin: {path: imglist/benchmark_cifar10/test_tin.txt, images: images}
    lsun: {path: imglist/benchmark_cifar10/test_lsun.txt, images: images}
    places365: {path: imglist/benchmark_cifar10/test_places365.txt, images: images}
  ood_val: {}
