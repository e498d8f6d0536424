# OpenOOD v1.5's near and far groups for cifar100. data.root is OpenOOD's data folder.
# The training set is balanced; for a long-tailed model, give its own data.train or data.imbalance.
data:
  name: openood_cifar100
  root: data
  train: {path: benchmark_imglist/cifar100/train_cifar100.txt, images: images_classic}
  val: {path: benchmark_imglist/cifar100/val_cifar100.txt, images: images_classic}
  test: {path: benchmark_imglist/cifar100/test_cifar100.txt, images: images_classic}
  imbalance: null
  ood:
    cifar10: {path: benchmark_imglist/cifar100/test_cifar10.txt, images: images_classic, group: near}
    tin: {path: benchmark_imglist/cifar100/test_tin.txt, images: images_classic, group: near}
    mnist: {path: benchmark_imglist/cifar100/test_mnist.txt, images: images_classic, group: far}
    svhn: {path: benchmark_imglist/cifar100/test_svhn.txt, images: images_classic, group: far}
    texture: {path: benchmark_imglist/cifar100/test_texture.txt, images: images_classic, group: far}
    places365: {path: benchmark_imglist/cifar100/test_places365.txt, images: images_classic, group: far}
  ood_val:
    tin: {path: benchmark_imglist/cifar100/val_tin.txt, images: images_classic}
