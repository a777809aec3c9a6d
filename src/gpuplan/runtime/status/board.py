"""All that the dashboard's first page shows, read from the database at one go."""

import math
from dataclasses import dataclass, field, replace

import pandas as pd

from gpuplan.domain.cluster import Node
from gpuplan.domain.problem import Window
from gpuplan.domain.units import DAY, HOUR, WEEK, Instant
from gpuplan.history.jobs import to_instants
from gpuplan.reporting.plan_grid import PlanGrid, Stay, fill_grid
from gpuplan.reporting.status import Accuracy, ServiceStep
from gpuplan.runtime.status.accuracy import read_accuracy
from gpuplan.runtime.status.source import Source
from gpuplan.runtime.status.steps import service_steps
from gpuplan.storage.extent import job_count, last_demand
from gpuplan.storage.history import History


@dataclass(frozen=True, slots=True)
class Layout:
    """The rows of `grid` are the GPUs of `nodes`. Only if `applied` is its first step committed."""

    nodes: list[Node]
    grid: PlanGrid
    start: Instant
    step_seconds: float
    applied: bool


@dataclass(frozen=True, slots=True)
class Course:
    """A service over time. `demand` and `held` have the columns `time`, in seconds, and `gpus`."""

    demand: pd.DataFrame
    held: pd.DataFrame | None = None
    steps: list[ServiceStep] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Board:
    """What was imported is given only where the plan does not show it: with no plan, or a simulated one."""

    layout: Layout | None = None
    courses: dict[str, Course] = field(default_factory=dict)
    last_demand: dict[str, Instant] = field(default_factory=dict)
    accuracy: list[Accuracy] = field(default_factory=list)
    imported_jobs: int = 0
    imported_demand: dict[str, Course] = field(default_factory=dict)


def read_board(source: Source) -> Board:
    board = Board(last_demand=last_demand(source.history), accuracy=read_accuracy(source.journal))
    if source.states:
        board = replace(board, layout=_layout(source), courses=_courses(source))
    if source.states and source.settings.managers:
        return board
    real = History(source.engine, "real", source.settings.services)
    return replace(board, imported_jobs=job_count(real), imported_demand=_last_weeks(real))


def _layout(source: Source) -> Layout:
    basis, plan = source.state.basis, source.state.plan
    snapshot, start, length = basis.snapshot, basis.step_start, basis.step_seconds
    # A snapshot leaves out the nodes that are down.
    known = {node.name: replace(node, state="failed") for node in source.settings.cluster_nodes()}
    known |= {node.name: node for node in snapshot.nodes}
    nodes = sorted(known.values(), key=lambda node: node.pool)
    kinds = {job.id: job.kind for job in (*snapshot.waiting, *(run.job for run in snapshot.running))}
    stays = [Stay(j.id, kinds.get(j.id), j.gpus, j.start, j.start + basis.run_steps[j.id]) for j in plan.jobs]
    windows = [
        Window(w.name, math.floor((w.start - start) / length), math.ceil((w.end - start) / length), w.nodes)
        for w in snapshot.maintenance
    ]
    steps = round(source.settings.planning.horizon_hours * HOUR / length)
    grid = fill_grid(nodes, steps, stays, plan.services, windows)
    return Layout(nodes, grid, start, length, source.mode == "apply")


def _courses(source: Source) -> dict[str, Course]:
    since = source.state.basis.step_start - DAY
    demand, held = source.history.demand(since), source.journal.holdings(since)
    return {
        name: Course(_samples(demand, name), held[held["service"] == name], steps)
        for name, steps in service_steps(source).items()
    }


def _last_weeks(history: History) -> dict[str, Course]:
    """An export may be old, so each service's week ends at its newest sample."""
    newest = last_demand(history)
    return {name: Course(_samples(history.demand(newest[name] - WEEK), name)) for name in sorted(newest)}


def _samples(demand: pd.DataFrame, service: str) -> pd.DataFrame:
    own = demand[demand["service"] == service]
    return pd.DataFrame({"time": to_instants(own["time"]), "gpus": own["gpus"]})
