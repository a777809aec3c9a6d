"""The outcome of a replan, with its summary, its MLflow run and its chart."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.controller.status.dashboard import store_experiment
from gpuplan.controller.writer import Committed
from gpuplan.model.units import iso
from gpuplan.model.wording import counted
from gpuplan.reports.plan_chart import save_plan_chart
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.audit import AuditRecord
from gpuplan.training.champions import Models
from gpuplan.training.drift import Drift
from gpuplan.training.registry import end_killed_runs
from gpuplan.training.tracking import open_mlflow, start_run


@dataclass(frozen=True, slots=True)
class Replan:
    """The outcome of a replan. `actions` are those of its step, which the event loop may have begun."""

    models: Models
    proposal: Proposal
    committed: Committed
    actions: tuple[AuditRecord, ...]
    warnings: tuple[str, ...]
    drift: tuple[Drift, ...] = ()
    place: str = "on the simulated cluster"

    def warned(self, *warnings: str) -> "Replan":
        return replace(self, warnings=(*self.warnings, *warnings))

    @property
    def started(self) -> list[AuditRecord]:
        return [record for record in self.actions if record.action == "start"]

    @property
    def changes(self) -> tuple[str, ...]:
        """How the step differs from the heuristic's, if it follows this solve."""
        return self.proposal.changes if self.is_followed else ()

    @property
    def is_followed(self) -> bool:
        return self.committed.state.followed == self.proposal.time

    @property
    def cost(self) -> float | None:
        return self.proposal.cost if self.is_followed else self.proposal.heuristic_cost

    def summary(self) -> str:
        plan, gap = self.committed.plan, self.proposal.gap
        held = ", ".join(f"{service.name} {len(service.gpus[0])}" for service in plan.services)
        running, later = sum(job.start == 0 for job in plan.jobs), sum(job.start > 0 for job in plan.jobs)
        lines = {
            "Jobs": f"{len(self.started)} started, {running} running, {later} planned for later, "
            f"{len(plan.waiting)} not yet placed",
            "Services": f"GPUs held: {held}" if held else "none",
            "Decided": self._who_decided(),
            "Solve": "no answer" if gap is None else f"within {gap:.1%} of the optimum",
            "Models": f"run time {self.models.run_time.label}, demand {self.models.demand.label}",
        }
        did = "Committed a step" if self.committed.mode == "apply" else "Changed nothing, in shadow mode,"
        title = f"{did} {self.place} at {iso(round(self.committed.time))}."
        return "\n".join([title, *(f"  {name:<9} {text}" for name, text in lines.items())])

    def _who_decided(self) -> str:
        if self.is_followed:
            changes, gain = counted(len(self.changes), "change"), self.proposal.gain
            return f"by the MILP: {changes} to the heuristic's plan, which cut its cost by {gain:,.1f}"
        who = (
            "by the MILP, earlier in the step"
            if self.committed.state.plan.by == "milp"
            else "by the heuristic"
        )
        is_unbeaten = self.proposal.cost is not None and not self.proposal.plan
        return f"{who}: this solve found no clearly better plan" if is_unbeaten else who


def log_replan(settings: Settings, replan: Replan) -> None:
    """Log a replan as an MLflow run: its figures, its plan, a chart, and what the MILP changed.

    The run is named after its time. It covers the step's actions up to the flow's commit, including the event
    loop's. A figure that needs the MILP's answer is left out when there is none.

    - `decided_by` is `heuristic` or `milp`, and `mode` says the same as `fast` or `full`. `applied` is false
      in shadow mode. `run_time_model` and `demand_model` name the versions that forecast.
    - `heuristic_cost` and `committed_cost` are each plan's cost, and `gain` is the difference.
    - `objective` is the plan's cost with its sign turned, `bound` is the most that any plan could reach, and
      `gap` is the share between the two.
    - `milp_changes` counts the ways in which the MILP's step differs from the heuristic's. `milp_starts`,
      `milp_stops` and `milp_scalings` count the actions that it decided.
    - `drift.*` are the figures of the drift check.
    - `decisions.json` has the changes in words, and the actions as the audit log has them.
    - `plan.json` is the committed plan, and `grid.svg` is its chart. `full-solve.json` is a copy of the plan,
      which is there only if that plan is the solve's answer.
    """
    committed, proposal = replan.committed, replan.proposal
    experiment = settings.names.experiment("replan")
    with open_mlflow(settings) as client, start_run(client, experiment, iso(round(committed.time))) as run:
        parameters = {
            "applied": committed.mode == "apply",
            "mode": committed.plan.mode,
            "decided_by": committed.state.plan.by,
            "time_limit_seconds": settings.planning.time_limit_seconds,
            "run_time_model": replan.models.run_time.label,
            "demand_model": replan.models.demand.label,
        }
        by_milp = Counter(record.action for record in replan.actions if record.decided_by == "milp")
        metrics = {
            "objective": committed.plan.objective,
            "bound": committed.plan.bound,
            "gap": proposal.gap,
            "heuristic_cost": proposal.heuristic_cost,
            "committed_cost": replan.cost,
            "gain": proposal.gain if replan.is_followed else 0,
            "milp_changes": len(replan.changes),
            "milp_starts": by_milp["start"],
            "milp_stops": by_milp["stop"],
            "milp_scalings": by_milp["scale"],
            "jobs_started": len(replan.started),
            "jobs_planned": len(committed.plan.jobs),
            "jobs_unplaced": len(committed.plan.waiting),
            "warnings": len(replan.warnings),
        }
        for drift in replan.drift:
            metrics |= drift.metrics()
        run.log(parameters, metrics)
        plan = replace(committed.plan, warnings=replan.warnings).to_dict()
        decisions = {"changes": replan.changes, "actions": list(map(asdict, replan.actions))}
        documents = {"plan": plan, "decisions": decisions}
        if replan.is_followed or (proposal.cost is not None and not proposal.plan):
            documents["full-solve"] = plan
        for name, document in documents.items():
            (run.folder / f"{name}.json").write_text(json.dumps(document))
        save_chart(settings, committed, run.folder / "grid.svg")
        store_experiment(settings, run.experiment_id)
    end_killed_runs(settings)


def save_chart(settings: Settings, committed: Committed, path: Path) -> None:
    start, applied = settings.step_start(committed.time), committed.mode == "apply"
    save_plan_chart(committed.problem, committed.plan, path, start, applied)
