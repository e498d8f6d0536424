# Small adapters in a frozen pretrained backbone, for images that are unlike photos; see docs/your-images.md.
#   ltood train --config adapt --data.train photos --output runs/photos
data:
  batch_size: 8
model:
  class_path: ltood.methods.Adapt
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    pretrained: true
    optimizer: {name: adamw, lr: 0.001, weight_decay: 0.01, schedule: linear, warmup: 0.15}
    # No flips, and turns of under 14 degrees: a mirrored arrow or letter is of another class.
    augment: {crop: resized, min_area: 0.7, flip: false, trivial: 0.1}
trainer:
  max_epochs: 2  # each draws about 2,400 images, or all if there are more
detectors: [guarded_odds, guarded_msp, msp, energy, hpm, hpm_ratio, knn]
