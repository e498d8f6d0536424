"""One numbering of the classes, for every set and the model."""
