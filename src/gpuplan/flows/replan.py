"""The `replan` flow. It plans from the wall clock, never from the time that it was scheduled for."""

from pathlib import Path

from prefect import flow, get_run_logger

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError
from gpuplan.flows.banner import cluster_name
from gpuplan.flows.drift import answer_drift
from gpuplan.flows.tasks import as_task
from gpuplan.runtime.installation import open_installation
from gpuplan.runtime.models import Models, load_models
from gpuplan.runtime.plan_log import Replan, log_replan
from gpuplan.runtime.sampling import keep_samples
from gpuplan.runtime.writer import Committed, commit, propose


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
        done = answer_drift(config, installation, done)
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
    """The configuration is read again, since applying may have been switched off during the solve."""
    with open_installation(Settings.load(config)) as installation:
        return commit(installation, models.afresh())
