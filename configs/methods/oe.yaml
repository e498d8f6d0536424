# Outlier Exposure, with PASCL's first-stage recipe.
# It needs data.aux.
model:
  class_path: ltood.methods.OE
  init_args:
    aux_pool: 30000
    optimizer: {name: adam, lr: 1.0e-3, weight_decay: 5.0e-4, schedule: cosine, warmup: 0}
    augment: {trivial: 0, jitter: 0.8, greyscale: 0.2, padding: black}
    zero_init: false
data:
  batch_size: 256
trainer:
  max_epochs: 200
