"""A finished run at work on new images: predicting, reviewing what it rejects, and exporting it."""
