# Plain cross-entropy, with the data recipe's own optimiser, augmentation and length.
model:
  class_path: ltood.methods.PCERM
  init_args:
    tau: 0
