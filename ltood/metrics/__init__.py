"""From scores to figures: AUROC and its kin, thresholds, intervals and geometry."""
