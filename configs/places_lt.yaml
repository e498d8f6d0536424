# PC-ERM on Places-LT: 365 scenes, from a ResNet-152 that was trained on ImageNet. data.root holds train/ and val/ of
# Places365-Standard, with a folder for each class, and the three lists from facebookresearch/classifier-balancing.
data:
  root: data/places365_standard
  name: places_lt
  train: Places_LT_train.txt
  val: Places_LT_val.txt
  test: Places_LT_test.txt
  imbalance: null  # already long-tailed
  batch_size: 256
  ood: {textures: textures, svhn: svhn}  # ltood's choice; the lists name none
model:
  backbone: resnet152.tv_in1k
  pretrained: true
  image_size: 224
  optimizer: {name: sgd, lr: 0.01, weight_decay: 5.0e-4}
  augment: {crop: resized, trivial: 0.4}
trainer:
  devices: auto  # every GPU of the node
  max_epochs: 30
