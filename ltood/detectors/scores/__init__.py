"""The built-in detectors. Every file here is imported, and so registered, by `ltood.detectors`."""
