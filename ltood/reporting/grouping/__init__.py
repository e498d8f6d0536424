"""Finished runs as rows, sorted into those that compare and those that are seeds."""
