"""The entry point that `prefect deploy` reads for the `replan` flow."""

from gpuplan.flows.replan import replan

__all__ = ["replan"]
