"""Keeping the history up to date with what happens on the cluster."""
