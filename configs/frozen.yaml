# A linear head on a frozen pretrained backbone, for your own images; see docs/your-images.md.
#   ltood train --config frozen --data.train photos --output runs/photos
model:
  class_path: ltood.methods.Frozen
  init_args:
    backbone: vit_small_patch14_dinov2.lvd142m
    image_size: null  # 224 for DINOv2
    pretrained: true
trainer:
  max_epochs: 1
  precision: 32-true
detectors: [guarded_odds, guarded_msp, msp, energy, hpm, hpm_ratio, knn]
