# RotMix, with the data recipe's own optimiser, augmentation and length. These shares suit a hundred epochs or more.
model:
  class_path: ltood.methods.RotMix
  init_args:
    rotated: 0.3
    mixed: 0.5
