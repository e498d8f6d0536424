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
  max_epochs: 1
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
  class_path: ltood.methods.Frozen
  init_args:
    backbone: narrow
    image_size: 8
    tau: 1.0
    decay: 0.001
    feature_length: 25.0
    pretrained: false
    backbone_args:
      widths:
      - 8
      - 24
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
  batch_size: 256
  imbalance: 5.0
  name: null
  workers: null
  cache_gb: 32
  optional: null
plugin: null
detectors:
- guarded_msp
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
