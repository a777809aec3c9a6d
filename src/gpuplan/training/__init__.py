"""Retraining the forecasters, checking them for drift, and their versions in MLflow's registry."""

from gpuplan.environment import set_library_defaults

set_library_defaults()
