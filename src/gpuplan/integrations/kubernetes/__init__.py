"""Kubernetes: suspended Jobs, the Deployments that serve, and every other pod with a GPU."""
