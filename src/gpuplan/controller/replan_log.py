"""A replan's record in MLflow. It is written after the commit, which never waits on it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.controller.writer import Committed
from gpuplan.model.plan import Plan
from gpuplan.model.snapshot import StartJob
from gpuplan.model.units import iso
from gpuplan.reports.plan_chart import save_plan_chart
from gpuplan.training.champions import Models
from gpuplan.training.drift import Drift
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


def log_replan(settings: Settings, replan: Replan) -> None:
    """Log a replan as an MLflow run: its figures, its plans and a chart."""
    committed, solved = replan.committed, replan.solved
    with (
        open_mlflow(settings) as client,
        start_run(client, "replan", iso(round(committed.time))) as run,
    ):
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
