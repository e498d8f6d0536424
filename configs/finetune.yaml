# A pretrained timm backbone on your own class folders; see docs/your-images.md.
# data.root holds train/, with a folder per class. It may also hold val/ and test/, and ood/ with any other images.
data:
  train: train
  val: val
  test: test
  ood: {unknown: ood}
  optional: [val, test, ood]
  batch_size: 32
model:
  backbone: resnet18.a1_in1k
  pretrained: true
  optimizer:
    name: muon
    lr: 0.003
    weight_decay: 0.01
    warmup: 0.1
    least_warmup_steps: 0  # so low a rate needs no more
    rest_lr: 0.02
    rest_weight_decay: 0
  augment: {crop: resized, min_area: 0.5, trivial: 0.2}
trainer:
  max_epochs: 20
