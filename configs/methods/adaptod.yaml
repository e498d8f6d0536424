# AdaptOD, on a PC-ERM model that is trained first.
# It needs data.aux.
model:
  class_path: ltood.methods.AdaptOD
  init_args:
    optimizer: {name: sgd, lr: 0.1, weight_decay: 5.0e-4, schedule: cosine, warmup: 0}
    augment: {trivial: 0, jitter: 0.8, greyscale: 0.2, padding: black}
    zero_init: false
data:
  batch_size: 128
trainer:
  max_epochs: 220  # 200 of PC-ERM, then 20 on the head
