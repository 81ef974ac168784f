"""A commit as nodes: its files and its `.git`. Nothing here needs a mount."""
