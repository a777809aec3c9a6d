"""The `retrain` flow: retrain each forecaster, then delete old records so that no store grows for ever."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from uuid import UUID

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas import filters

from gpuplan.config.names import FLOWS, Names
from gpuplan.config.settings import Settings
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.savings import refresh_savings
from gpuplan.controller.status.links import mlflow_page
from gpuplan.controller.supervision.deployments import belongs, tag_this_run
from gpuplan.flows import as_task
from gpuplan.installation import open_installation
from gpuplan.model.units import DAY, Instant
from gpuplan.storage.audit import prune_audit
from gpuplan.storage.imports import prune_imports
from gpuplan.storage.renaming import note_name
from gpuplan.storage.utilization import prune_samples
from gpuplan.training.drift import note_retrain
from gpuplan.training.learners import read_learners
from gpuplan.training.registry import prune_retrains
from gpuplan.training.retraining import Retrained, retrain_model
from gpuplan.training.tracking import prune_replans

FLOW_RUNS_KEPT = 14 * DAY


@flow(name="retrain", persist_result=False)
def retrain(config: str) -> list[Retrained]:
    """Backtest, log and register each forecaster, and promote it if it is better. Then prune old records."""
    configuration = Configuration(Path(config))
    settings = configuration.load()
    for warning in filter(None, [configuration.warning, *tag_this_run(settings.names)]):
        get_run_logger().warning("%s", warning)
    try:
        results = _retrain(settings)
    finally:
        as_task("prune", _prune, Path(config), settings, time.time())
    _replay_savings(settings)
    return results


def _retrain(settings: Settings) -> list[Retrained]:
    logger = get_run_logger()
    with open_installation(settings, read_only=True) as installation:
        note_retrain(installation)
        note_name(installation.journal, settings.names, installation.clock())
        notices = [str(renaming)] if (renaming := installation.renaming()) else []
        learners = as_task("read history", read_learners, installation)
    results: list[Retrained] = []
    for learner in learners:
        result = as_task(f"retrain {learner.forecaster}", retrain_model, settings, learner)
        if result.run:
            result = replace(result, page=mlflow_page(settings, *result.run))
        if not results:
            result = replace(result, warnings=(*notices, *result.warnings))
        for warning in result.warnings:
            logger.warning("%s", warning)
        logger.info("%s", result.summary())
        results.append(result)
    return results


def _replay_savings(settings: Settings) -> None:
    """A long history's replay takes too long for a replan, so it is done here. A failure is a warning."""
    try:
        with open_installation(settings, read_only=True) as installation:
            refresh_savings(installation, may_take_long=True)
    except Exception as error:
        get_run_logger().warning("The savings were not refreshed: %s", error)


def _prune(config: Path, settings: Settings, now: Instant) -> None:
    """Delete each store's old records. One that fails is a warning, and the others are still pruned."""
    stores: dict[str, Callable[[], int]] = {
        "audit entries": lambda: prune_audit(settings, now),
        "utilization samples": lambda: prune_samples(settings, now),
        "copies for undoing imports": lambda: prune_imports(settings, now),
        "replans in MLflow": lambda: prune_replans(settings, now),
        "retrains in MLflow": lambda: prune_retrains(settings, now),
        "flow runs": lambda: prune_flow_runs(settings.names, config, now),
    }
    for records, delete in stores.items():
        try:
            get_run_logger().info("Old %s deleted: %d", records, delete())
        except Exception as error:
            get_run_logger().warning("Old %s were not deleted: %s", records, error)


def prune_flow_runs(names: Names, config: Path, now: Instant) -> int:
    """Delete this installation's old flow runs, with their task runs and logs. Returns how many."""
    flows = filters.FlowFilter(name=filters.FlowFilterName(any_=list(FLOWS)))
    due = {"before_": datetime.fromtimestamp(now - FLOW_RUNS_KEPT, UTC)}
    old, seen = filters.FlowRunFilter.model_validate({"expected_start_time": due}), 0
    own: set[UUID] = set()
    with get_client(sync_client=True) as client:
        while page := client.read_flow_runs(flow_filter=flows, flow_run_filter=old, offset=seen):
            own |= {run.id for run in page if belongs(run, names, config)}
            seen += len(page)
        for run_id in own:
            client.delete_flow_run(run_id)
    return len(own)
