"""What the fork server of `harness.forked` imports once, so that each command need not.

Prefect is left out, since it reads its server's address when it is imported.
"""

import gc
import importlib

from gpuplan.environment import tune_garbage_collector

PRELOADED = [
    "gpuplan.training",  # First, since it sets variables that MLflow reads.
    "gpuplan.cli.app",
    "gpuplan.controller.writer",
    "gpuplan.integrations.exports",
    "gpuplan.reports.plan_chart",
    "gpuplan.storage.imports",
    "gpuplan.training.drift",
    "gpuplan.training.retraining",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "tests.harness",
]

tune_garbage_collector()
for module in PRELOADED:
    importlib.import_module(module)
gc.freeze()
