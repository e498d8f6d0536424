"""The workflows as functions. Each command calls one of them."""
