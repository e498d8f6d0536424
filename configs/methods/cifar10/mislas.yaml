# The CIFAR-10-LT recipe. It goes after methods/mislas.
model:
  class_path: ltood.methods.MiSLAS
  init_args:
    smooth_head: 0.3
    smooth_tail: 0.0
    shift_statistics: false
    stage2_lr_factor: 0.5
