"""The Classifier, its backbones and its heads."""
