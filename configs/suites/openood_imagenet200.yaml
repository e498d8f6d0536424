# OpenOOD v1.5's near and far groups for imagenet200. data.root is OpenOOD's data folder.
# The training set is balanced; for a long-tailed model, give its own data.train or data.imbalance.
data:
  name: openood_imagenet200
  root: data
  train: {path: benchmark_imglist/imagenet200/train_imagenet200.txt, images: images_largescale}
  val: {path: benchmark_imglist/imagenet200/val_imagenet200.txt, images: images_largescale}
  test: {path: benchmark_imglist/imagenet200/test_imagenet200.txt, images: images_largescale}
  imbalance: null
  ood:
    ssb_hard: {path: benchmark_imglist/imagenet200/test_ssb_hard.txt, images: images_largescale, group: near}
    ninco: {path: benchmark_imglist/imagenet200/test_ninco.txt, images: images_largescale, group: near}
    inaturalist: {path: benchmark_imglist/imagenet200/test_inaturalist.txt, images: images_largescale, group: far}
    textures: {path: benchmark_imglist/imagenet200/test_textures.txt, images: images_classic, group: far}
    openimage_o: {path: benchmark_imglist/imagenet200/test_openimage_o.txt, images: images_largescale, group: far}
  ood_val:
    openimage_o: {path: benchmark_imglist/imagenet200/val_openimage_o.txt, images: images_largescale}
