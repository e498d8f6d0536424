"""The readers of folders, tables, lists, arrays and standard sets."""
