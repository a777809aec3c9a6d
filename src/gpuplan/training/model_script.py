"""The script that MLflow copies into each registered model, and runs to load it.

A stored copy can never be changed, so it imports nothing from gpuplan but the stable `gpuplan.pyfunc`.
"""

from mlflow.models import set_model

from gpuplan.pyfunc import Forecaster

set_model(Forecaster())
