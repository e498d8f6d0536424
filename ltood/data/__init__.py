"""Image sources, long-tail splits, augmentation and the DataModule."""
