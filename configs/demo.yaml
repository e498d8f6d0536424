# Handwritten digits that come with scikit-learn, made long-tailed. Nothing is downloaded.
data:
  name: digits_lt
  train: digits:train  # 0 to 6
  val: digits:val
  test: digits:test
  imbalance: 10
  batch_size: 32
  ood:
    other_digits: {path: "digits:ood", group: near}  # 8 and 9
    photos: {path: "photos:test", group: far}
  ood_val:
    other_digits: digits:ood_val  # 7
    photos: photos:val
  aux: photos:aux
model:
  backbone: narrow
  backbone_args: {widths: [16, 32, 64]}
  image_size: 16
  optimizer: {lr: 0.02, weight_decay: 0.1, rest_lr: 0.05}
  augment: {flip: false, trivial: 0.15}
trainer:
  max_epochs: 40
every_n_epochs: 10
