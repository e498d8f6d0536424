"""Many runs as one study: their grid, their shares of the machine, and their processes."""
