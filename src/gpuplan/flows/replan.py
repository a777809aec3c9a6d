"""The `replan` flow: solve, commit one step, and start a retrain if the forecasts have drifted.

It plans from the wall clock, never from the time that it was scheduled for.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.runtime import deployment

from gpuplan.config.settings import Settings
from gpuplan.controller.sampling import keep_samples
from gpuplan.controller.status.dashboard import store_accuracy
from gpuplan.controller.supervision.supervisor import cluster_name
from gpuplan.controller.writer import Committed, commit, propose
from gpuplan.flows import as_task
from gpuplan.flows.retrain import retrain
from gpuplan.installation import Installation, open_installation
from gpuplan.model.errors import GpuplanError
from gpuplan.model.plan import Plan
from gpuplan.model.snapshot import StartJob
from gpuplan.model.units import HOUR, iso
from gpuplan.reports.plan_chart import save_plan_chart
from gpuplan.training.champions import Models, load_models
from gpuplan.training.drift import COOL_DOWN, Drift, check_drift, cooling_down, note_retrain
from gpuplan.training.tracking import open_mlflow, start_run


@dataclass(frozen=True, slots=True)
class Replan:
    """The outcome of a replan. `solved` is the full solve, whose proposal the commit began from."""

    models: Models
    solved: Plan
    committed: Committed
    warnings: tuple[str, ...]
    drift: tuple[Drift, ...] = ()
    place: str = "on the simulated cluster"

    def warned(self, *warnings: str) -> "Replan":
        return replace(self, warnings=(*self.warnings, *warnings))

    @property
    def started(self) -> list[StartJob]:
        return [action for action in self.committed.actions if isinstance(action, StartJob)]

    def summary(self) -> str:
        plan, gap = self.committed.plan, self.solved.gap
        held = ", ".join(f"{service.name} {len(service.gpus[0])}" for service in plan.services)
        running, later = sum(job.start == 0 for job in plan.jobs), sum(job.start > 0 for job in plan.jobs)
        lines = {
            "Jobs": f"{len(self.started)} started, {running} running, {later} planned for later, "
            f"{len(plan.waiting)} not yet placed",
            "Services": f"GPUs held: {held}" if held else "none",
            "Solve": "no bound within the time limit" if gap is None else f"within {gap:.1%} of the optimum",
            "Models": f"run time {self.models.run_time.label}, demand {self.models.demand.label}",
        }
        did = "Committed a step" if self.committed.mode == "apply" else "Changed nothing, in shadow mode,"
        title = f"{did} {self.place} at {iso(round(self.committed.time))}."
        return "\n".join([title, *(f"  {name:<9} {text}" for name, text in lines.items())])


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
    retrains = FlowFilter(name=FlowFilterName(any_=[retrain.name]))
    with get_client(sync_client=True) as client:
        for found in client.read_deployments(flow_filter=retrains):
            if found.parameters.get("config") == config:
                client.create_flow_run_from_deployment(found.id, tags=["drift"])
                return True
    return False


def log_replan(settings: Settings, replan: Replan) -> None:
    """Log a replan as an MLflow run: its figures, its plans and a chart. The commit never waits on this."""
    committed, solved = replan.committed, replan.solved
    with open_mlflow(settings) as client, start_run(client, "replan", iso(round(committed.time))) as run:
        parameters = {
            "applied": committed.mode == "apply",
            "mode": solved.mode,
            "time_limit_seconds": settings.planning.time_limit_seconds,
            "run_time_model": replan.models.run_time.label,
            "demand_model": replan.models.demand.label,
        }
        metrics = {
            "objective": solved.objective,
            "bound": solved.bound,
            "gap": solved.gap,
            "jobs_started": len(replan.started),
            "jobs_planned": len(committed.plan.jobs),
            "jobs_unplaced": len(committed.plan.waiting),
            "warnings": len(replan.warnings),
        }
        for drift in replan.drift:
            metrics |= drift.metrics()
        run.log(parameters, metrics)
        documents = {"plan": replace(committed.plan, warnings=replan.warnings), "full-solve": solved}
        for name, plan in documents.items():
            (run.folder / f"{name}.json").write_text(json.dumps(plan.to_dict()))
        save_chart(settings, committed, run.folder / "grid.svg")


def save_chart(settings: Settings, committed: Committed, path: Path) -> None:
    start, applied = settings.step_start(committed.time), committed.mode == "apply"
    save_plan_chart(committed.problem, committed.plan, path, start, applied)
