"""The entry point that `prefect deploy` reads for the `retrain` flow."""

from gpuplan.flows.retrain import retrain

__all__ = ["retrain"]
