"""What a downloaded model's BatchNorm statistics say about its preprocessing."""
