# A pretrained timm backbone on your own class folders; see docs/your-images.md.
# data.root holds train/, val/ and test/, each with a folder per class, and ood/ with any other images.
data:
  train: train
  val: val
  test: test
  ood: {unknown: ood}
  batch_size: 32
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  optimizer: {name: adamw, lr: 5.0e-4, weight_decay: 0.05, warmup: 0.1}
  augment: {crop: resized, min_area: 0.5, trivial: 0.2}
trainer:
  max_epochs: 20
