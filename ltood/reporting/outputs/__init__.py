"""The views: terminal, HTML, files for a paper, and W&B."""
