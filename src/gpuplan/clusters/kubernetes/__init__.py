"""Kubernetes: suspended Jobs, the Deployments that serve, and every other pod with a GPU."""

from gpuplan.clusters.kubernetes.discovery import discover
from gpuplan.clusters.kubernetes.manager import Kubernetes

__all__ = ["Kubernetes", "discover"]
