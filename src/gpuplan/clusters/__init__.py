"""Observing a cluster and applying actions to it."""
