"""The steps from a trained model to a finished run, in their order."""
