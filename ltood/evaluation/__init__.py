"""Feature extraction, metrics, geometry diagnostics and the results record."""
