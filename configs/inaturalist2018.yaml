# PC-ERM on iNaturalist 2018: 8,142 species. data.root holds the competition's train_val2018/, and the two lists
# from facebookresearch/classifier-balancing, whose schedule this follows. The published figures are on the `val` list.
data:
  root: data/inaturalist2018
  name: inaturalist2018
  train: iNaturalist18_train.txt
  test: iNaturalist18_val.txt
  imbalance: null  # already long-tailed
  batch_size: 512
  ood: {places365: places365, textures: textures}  # ltood's choice; the benchmark names none
model:
  backbone: resnet50
  image_size: 224
  optimizer: {name: sgd, lr: 0.2, weight_decay: 1.0e-4}
  augment: {crop: resized, trivial: 0.4}
trainer:
  devices: auto  # every GPU of the node
  max_epochs: 90
