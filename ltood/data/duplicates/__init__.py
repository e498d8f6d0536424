"""Each image's identity, and the rule that no image plays two roles."""
