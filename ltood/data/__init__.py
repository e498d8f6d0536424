"""Images from their sources to batches: reading, classes, duplicates, splits and loaders."""
