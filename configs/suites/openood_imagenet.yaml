# OpenOOD v1.5's near and far groups for imagenet. data.root is OpenOOD's data folder.
# The training set is balanced; for a long-tailed model, give its own data.train or data.imbalance.
data:
  name: openood_imagenet
  root: data
  train: {path: benchmark_imglist/imagenet/train_imagenet.txt, images: images_largescale}
  val: {path: benchmark_imglist/imagenet/val_imagenet.txt, images: images_largescale}
  test: {path: benchmark_imglist/imagenet/test_imagenet.txt, images: images_largescale}
  imbalance: null
  ood:
    ssb_hard: {path: benchmark_imglist/imagenet/test_ssb_hard.txt, images: images_largescale, group: near}
    ninco: {path: benchmark_imglist/imagenet/test_ninco.txt, images: images_largescale, group: near}
    inaturalist: {path: benchmark_imglist/imagenet/test_inaturalist.txt, images: images_largescale, group: far}
    textures: {path: benchmark_imglist/imagenet/test_textures.txt, images: images_classic, group: far}
    openimage_o: {path: benchmark_imglist/imagenet/test_openimage_o.txt, images: images_largescale, group: far}
  ood_val:
    openimage_o: {path: benchmark_imglist/imagenet/val_openimage_o.txt, images: images_largescale}
