"""The `retrain` flow."""

import time
from pathlib import Path

from prefect import flow, get_run_logger

from gpuplan.config.settings import Settings
from gpuplan.flows.pruning import prune
from gpuplan.flows.tasks import as_task
from gpuplan.runtime.drift import note_retrain
from gpuplan.runtime.installation import open_installation
from gpuplan.runtime.learners import read_learners
from gpuplan.runtime.retraining import Retrained, retrain_model


@flow(name="retrain", persist_result=False)
def retrain(config: str) -> list[Retrained]:
    """Backtest, log and register each forecaster, and promote it if it is better. Then prune old records."""
    settings = Settings.load(Path(config))
    try:
        return _retrain(settings)
    finally:
        as_task("prune", prune, Path(config), settings, time.time())


def _retrain(settings: Settings) -> list[Retrained]:
    logger = get_run_logger()
    with open_installation(settings, read_only=True) as installation:
        note_retrain(settings.state_dir, installation.clock())
        learners = as_task("read history", read_learners, installation)
    results = []
    for learner in learners:
        result = as_task(f"retrain {learner.forecaster}", retrain_model, settings, learner)
        for warning in result.warnings:
            logger.warning("%s", warning)
        logger.info("%s", result.summary())
        results.append(result)
    return results
