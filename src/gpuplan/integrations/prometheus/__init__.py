"""Prometheus: what the services want, how busy the GPUs are, and which pods have run."""
