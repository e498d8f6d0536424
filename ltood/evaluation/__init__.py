"""From a bank to results: calibrating, scoring, and choosing the default detector."""
