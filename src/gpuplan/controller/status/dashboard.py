"""What the dashboard's first page shows beyond the status, read from the database in one go."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.controller.savings import Loan, Savings, lent_now, read_savings
from gpuplan.controller.status.overview import audit_entries
from gpuplan.controller.status.source import StatusSource, service_steps
from gpuplan.controller.status.views import Accuracy, AuditEntry, ServiceStep
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.problem import MaintenanceSteps
from gpuplan.model.units import DAY, HOUR, WEEK, Instant
from gpuplan.reports.plan_chart import PlanLayout
from gpuplan.reports.plan_grid import GridSpan, fill_grid, with_unnamed_jobs
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal

if TYPE_CHECKING:  # It loads MLflow, which a reader does not need.
    from gpuplan.training.drift import Drift

LATEST_ACTIONS = 8


@dataclass(frozen=True, slots=True)
class ServiceTimeline:
    """A service over time. `demand` and `held` have the columns `time`, in seconds, and `gpus`."""

    demand: pd.DataFrame
    held: pd.DataFrame | None = None
    steps: list[ServiceStep] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class DashboardData:
    """Lending and its savings, the plan, the latest actions, timelines, accuracy, and imported history.

    Imported history is given only where the plan does not show it: with no plan, or a simulated one.
    """

    loans: dict[str, Loan] = field(default_factory=dict)
    savings: Savings | None = None
    layout: PlanLayout | None = None
    actions: list[AuditEntry] = field(default_factory=list)
    timelines: dict[str, ServiceTimeline] = field(default_factory=dict)
    last_demand: dict[str, Instant] = field(default_factory=dict)
    accuracy: list[Accuracy] = field(default_factory=list)
    imported_jobs: int = 0
    imported_demand: dict[str, ServiceTimeline] = field(default_factory=dict)


def read_dashboard(source: StatusSource) -> DashboardData:
    data = DashboardData(last_demand=source.history.last_demand(), accuracy=read_accuracy(source.journal))
    if source.states:
        actions = audit_entries(source, 0, None, LATEST_ACTIONS)[::-1]
        data = replace(
            data,
            loans=lent_now(source.journal, source.settings, source.state.context.snapshot, source.mode),
            savings=read_savings(source.journal, source.settings, source.now),
            layout=_layout(source),
            actions=actions,
            timelines=_timelines(source),
        )
    if source.states and source.settings.managers:
        return data
    real = History(source.engine, "real", source.settings.services)
    return replace(data, imported_jobs=real.job_count(), imported_demand=_last_weeks(real))


def store_experiment(settings: Settings, experiment_id: str) -> None:
    """Store the id of MLflow's experiment of replans, so that the dashboard can link to it without asking."""
    with open_database(settings) as engine:
        Journal(engine).put("replan experiment", {"of": _experiment(settings), "id": experiment_id})


def read_experiment(source: StatusSource) -> str | None:
    """That id, if a replan has been logged to the experiment that is configured now."""
    stored = source.journal.get("replan experiment")
    return stored["id"] if stored and stored["of"] == _experiment(source.settings) else None


def store_accuracy(journal: Journal, drifts: Iterable["Drift"], now: Instant) -> None:
    """Store what the last drift check measured, so that the dashboard needs only the database."""
    journal.put("accuracy", [_accuracy(drift, now).model_dump() for drift in drifts])


def read_accuracy(journal: Journal) -> list[Accuracy]:
    return [Accuracy.model_validate(stored) for stored in journal.get("accuracy") or ()]


def _experiment(settings: Settings) -> list[str | None]:
    return [settings.mlflow.url, settings.names.experiment("replan")]


def _layout(source: StatusSource) -> PlanLayout:
    context, plan = source.state.context, source.state.plan
    snapshot, start, length = context.snapshot, context.step_start, context.step_seconds
    # A snapshot leaves out the nodes that are down.
    known = {node.name: replace(node, state="failed") for node in source.settings.cluster_nodes()}
    known |= {node.name: node for node in snapshot.nodes}
    nodes = sorted(known.values(), key=lambda node: node.pool)
    kinds = {job.id: job.kind for job in (*snapshot.waiting, *(run.job for run in snapshot.running))}
    spans = [
        GridSpan(j.id, kinds.get(j.id), j.gpus, j.start, j.start + context.run_steps[j.id]) for j in plan.jobs
    ]
    windows = [
        MaintenanceSteps(
            w.name, math.floor((w.start - start) / length), math.ceil((w.end - start) / length), w.nodes
        )
        for w in snapshot.maintenance
    ]
    steps = round(source.settings.planning.horizon_hours * HOUR / length)
    grid = fill_grid(nodes, steps, spans, plan.services, windows)
    unnamed = source.left_out.runs
    grid = with_unnamed_jobs(grid, unnamed)
    return PlanLayout(nodes, grid, start, length, source.mode == "apply", is_crowded=bool(unnamed))


def _timelines(source: StatusSource) -> dict[str, ServiceTimeline]:
    since = source.state.context.step_start - DAY
    demand, held = source.history.demand(since), source.journal.holdings(since)
    return {
        name: ServiceTimeline(_samples(demand, name), held[held["service"] == name], steps)
        for name, steps in service_steps(source).items()
    }


def _last_weeks(history: History) -> dict[str, ServiceTimeline]:
    """Each service's last week of demand. It ends at the newest sample, since an export may be old."""
    newest = history.last_demand()
    return {
        name: ServiceTimeline(_samples(history.demand(newest[name] - WEEK), name)) for name in sorted(newest)
    }


def _samples(demand: pd.DataFrame, service: str) -> pd.DataFrame:
    own = demand[demand["service"] == service]
    return pd.DataFrame({"time": to_instants(own["time"]), "gpus": own["gpus"]})


def _accuracy(drift: "Drift", now: Instant) -> Accuracy:
    def worded(error: float) -> str | None:
        return drift.score_format.miss(error) if math.isfinite(error) else None

    coverage = drift.observed.p90_coverage
    return Accuracy(
        time=now,
        forecaster=drift.forecaster,
        miss=worded(drift.observed.error),
        trial_miss=worded(drift.promised.error),
        p90_coverage=coverage if math.isfinite(coverage) else None,
        drifted=drift.found if drift.judged else None,
    )
