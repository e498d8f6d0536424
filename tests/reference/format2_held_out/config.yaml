seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 8
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: ltood.methods.PCERM
  init_args:
    tau: 1.0
    label_smoothing: 0.0
    backbone: narrow
    stem: null
    image_size: 8
    pretrained: false
    backbone_args:
      widths:
      - 4
      - 8
    optimizer:
      name: muon
      lr: 0.03
      weight_decay: 0.25
      momentum: 0.9
      schedule: cosine
      warmup: 0.03
      least_warmup_steps: 40
      final_lr: 0.0
      rest_lr: 0.02
      rest_weight_decay: 0.001
    augment:
      crop: pad
      min_area: 0.2
      flip: false
      trivial: 0.4
      jitter: 0.0
      greyscale: 0.0
      cutout: 0.0
    early_size: null
    early_share: 0.7
    compile: null
    cuda_graph: null
    mirror: false
data:
  root: /
  train: digits:train
  val: null
  test: null
  ood:
    digits:
      path: digits:ood
      limit: 60
  ood_val: null
  aux: null
  batch_size: 32
  imbalance: 5.0
  name: null
  workers: null
  cache_gb: 32
  optional: null
plugin: null
detectors:
- fusion
- hpm
tune: false
keep: 95.0
save_features: null
every_n_epochs: null
checkpoint_seconds: 120.0
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  group: null
  tags: []
