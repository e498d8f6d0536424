"""What runs a method: optimisers, CUDA graphs, and the checks of a Trainer."""
