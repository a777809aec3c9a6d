"""Prometheus: what the services want, and how busy the GPUs are."""

from gpuplan.clusters.prometheus.pulse import Pulse
from gpuplan.clusters.prometheus.source import Prometheus

__all__ = ["Prometheus", "Pulse"]
