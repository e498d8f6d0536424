"""From config files and options to a method, its data and its settings."""
