"""A run's folder: writing it, locking it and opening it again."""
