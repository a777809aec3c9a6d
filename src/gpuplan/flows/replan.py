"""The `replan` flow: solve, commit one step, and start a retrain if the forecasts have drifted.

It plans from the wall clock, never from the time that it was scheduled for.
"""

from dataclasses import replace
from pathlib import Path

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.runtime import deployment

from gpuplan.config.settings import Settings
from gpuplan.controller.replan_log import Replan, log_replan
from gpuplan.controller.sampling import keep_samples
from gpuplan.controller.status.dashboard import store_accuracy
from gpuplan.controller.supervision.supervisor import cluster_name
from gpuplan.controller.writer import Committed, commit, propose
from gpuplan.flows import as_task
from gpuplan.flows.retrain import retrain
from gpuplan.installation import Installation, open_installation
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import HOUR
from gpuplan.training.champions import Models, load_models
from gpuplan.training.drift import COOL_DOWN, check_drift, cooling_down, note_retrain


@flow(name="replan", persist_result=False)
def replan(config: str) -> Replan:
    """Forecast, solve in full mode, commit the current step, check for drift, and log to MLflow."""
    settings, logger = Settings.load(Path(config)), get_run_logger()
    with open_installation(settings, read_only=True) as installation:
        models = as_task("load models", load_models, installation)
        try:
            solved = as_task("solve", propose, installation, models)
        except Exception as error:
            as_task("commit", _commit, Path(config), models)
            raise GpuplanError(
                f"The solve failed ({error!r}), so the step was committed from the last proposal."
            ) from error
        committed = as_task("commit", _commit, Path(config), models)
        warnings = dict.fromkeys([*models.warnings, *solved.warnings, *committed.warnings])
        done = Replan(models, solved, committed, tuple(warnings), place=f"on {cluster_name(settings)}")
        done = _handle_drift(config, installation, done)
        try:
            as_task("keep samples", keep_samples, installation)
        except Exception as error:
            done = done.warned(f"Utilization samples will be read later. {error}")
    try:
        as_task("log to MLflow", log_replan, settings, done)
    except Exception as error:
        done = done.warned(f"The plan is committed, but not logged to MLflow: {error}")
    for warning in done.warnings:
        logger.warning("%s", warning)
    logger.info("%s", done.summary())
    return done


def _commit(config: Path, models: Models) -> Committed:
    """Read the configuration again and commit: applying may have been switched off during the solve."""
    with open_installation(Settings.load(config)) as installation:
        return commit(installation, models.without_cache())


def _handle_drift(config: str, installation: Installation, done: Replan) -> Replan:
    """Check for drift, and retrain if need be. The step is committed, so a failure is only a warning."""
    try:
        done = replace(done, drift=tuple(as_task("check drift", check_drift, installation, done.models)))
        store_accuracy(installation.journal, done.drift, installation.clock())
    except Exception as error:
        return done.warned(f"The plan is committed, but drift was not checked: {error}")
    if not (found := [drift for drift in done.drift if drift.found]):
        return done
    done = done.warned(*(drift.warning() for drift in found))
    state_dir, now = installation.settings.state_dir, installation.clock()
    if not any(drift.has_new_history for drift in found):
        return done.warned("No retrain was started: the last one saw all of this history.")
    try:
        if cooling_down(state_dir, now):
            return done.warned(f"No retrain was started: the last began under {COOL_DOWN / HOUR:g} h ago.")
        note_retrain(state_dir, now)
        return done.warned(_start_retrain(config))
    except Exception as error:
        return done.warned(f"The plan is committed, but the retrain for the drift failed: {error}")


def _start_retrain(config: str) -> str:
    # A scheduled replan must not wait for a retrain: while it runs, the next ones are cancelled.
    if deployment.id and _run_retrain_deployment(config):
        return "A retrain was started because of the drift."
    return " ".join(["Retrained because of the drift.", *(result.verdict() for result in retrain(config))])


def _run_retrain_deployment(config: str) -> bool:
    """Start a run of this installation's retrain deployment, if it has one."""
    with get_client(sync_client=True) as client:
        for found in client.read_deployments(
            flow_filter=FlowFilter(name=FlowFilterName(any_=[retrain.name]))
        ):
            if found.parameters.get("config") == config:
                client.create_flow_run_from_deployment(found.id, tags=["drift"])
                return True
    return False
