"""Reading and writing weight files. No code in a file is ever run."""
