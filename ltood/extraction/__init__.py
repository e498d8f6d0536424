"""Running a network over images, once each. Evaluation and the frozen method both build on it."""
