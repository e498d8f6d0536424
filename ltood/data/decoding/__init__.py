"""From an image file to 8-bit RGB pixels."""
