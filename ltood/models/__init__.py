"""The Classifier, and readers for other projects' checkpoints."""
