"""Synthetic history. Each row depends only on its own time, so overlapping windows agree."""
