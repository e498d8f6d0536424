"""The readers of other projects' checkpoints."""
