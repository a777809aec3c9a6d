"""A plan as a grid with a cell for each GPU and step, and that grid as `gpuplan plan` prints it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from rich.console import Group
from rich.table import Table
from rich.text import Text

from gpuplan.model.cluster import Node
from gpuplan.model.plan import Plan, ServiceHolding, Wait
from gpuplan.model.problem import MaintenanceSteps, Problem
from gpuplan.model.runs import runs_of
from gpuplan.model.score import score
from gpuplan.model.units import Ints
from gpuplan.model.wording import printable

IDLE, SERVICE = "idle", "service"
JOB_KINDS = ("training", "batch_inference", "quantization", "job")
CLOSED = ("drained", "maintenance", "failed")
KINDS = (*JOB_KINDS, SERVICE, IDLE, *CLOSED)
NAMES = {
    "training": "training",
    "batch_inference": "batch inference",
    "quantization": "quantization",
    "job": "job of unknown kind",
    SERVICE: "real-time inference",
    IDLE: "idle",
    **{kind: kind for kind in CLOSED},
}

MOST_ROWS = 32
MOST_REASONS = 10
MOST_NAMED = 5
LONGEST_LABEL = 24
TICK_COLUMNS = 8
LETTERS = dict(zip(KINDS, "tbqjs.-#x", strict=True))
_STYLES = ("blue", "green", "magenta", "cyan", "yellow", "bright_black", "bright_black", "red", "red")
COLOURS = dict(zip(KINDS, _STYLES, strict=True))


@dataclass(frozen=True, slots=True)
class PlanGrid:
    """Who holds each GPU in each step.

    `holder[gpu, step]` indexes `workloads`, whose last entry is nobody. `kind` likewise indexes `KINDS`. A
    cell that nobody holds is idle if work could be put there, and otherwise says what closes it.
    """

    gpus: list[str]
    workloads: list[str]
    holder: Ints
    kind: Ints


class GridSpan(NamedTuple):
    """A job on its GPUs, from step `start` up to `end`."""

    id: str
    kind: str | None
    gpus: Sequence[str]
    start: int
    end: int


def grid_of(problem: Problem, plan: Plan) -> PlanGrid:
    spans = [GridSpan(r.job.id, r.job.kind, r.gpus, r.start, r.end) for r in runs_of(problem, plan.jobs)]
    return fill_grid(problem.nodes, problem.horizon_steps, spans, plan.services, problem.maintenance)


def fill_grid(
    nodes: Sequence[Node],
    steps: int,
    spans: Sequence[GridSpan],
    services: Sequence[ServiceHolding],
    maintenance: Iterable[MaintenanceSteps],
) -> PlanGrid:
    gpus = [gpu for node in nodes for gpu in node.gpu_names()]
    row = {gpu: number for number, gpu in enumerate(gpus)}
    workloads = [*(span.id for span in spans), *(service.name for service in services), ""]
    kinds = [*(span.kind or "job" for span in spans), *(SERVICE for _ in services), IDLE]
    nobody = len(workloads) - 1
    holder = np.full((len(gpus), steps), nobody)
    for number, span in enumerate(spans):
        holder[[row[gpu] for gpu in span.gpus if gpu in row], span.start : span.end] = number
    for number, service in enumerate(services, len(spans)):
        for step, held in enumerate(service.gpus[:steps]):
            holder[[row[gpu] for gpu in held], step] = number
    used = np.array([KINDS.index(kind) for kind in kinds])[holder]
    kind = np.where(holder == nobody, _when_empty(nodes, steps, maintenance), used)
    return PlanGrid(gpus, workloads, holder, kind)


def with_unnamed_jobs(grid: PlanGrid, runs: Mapping[str, Mapping[str, int]]) -> PlanGrid:
    """The grid with more cells that have a kind but no holder. `runs` has steps as bits, by kind and GPU."""
    cells, steps = grid.kind.copy(), grid.kind.shape[1]
    for kind, by_gpu in runs.items():
        digits = "".join(f"{by_gpu.get(gpu, 0):0{steps}b}"[-steps:] for gpu in grid.gpus)
        is_set = np.frombuffer(digits.encode(), "S1").reshape(cells.shape)[:, ::-1] == b"1"
        cells[is_set] = KINDS.index(kind)
    return replace(grid, kind=cells)


def draw_plan(problem: Problem, plan: Plan, fifo: Plan, width: int) -> Group:
    """The grid, a comparison with FIFO, and why jobs wait. Cells are letters, so it reads without colour."""
    parts: list[Text | Table] = [
        _grid(problem, plan, width),
        _comparison(problem, plan, fifo),
        *_footnotes(problem, plan),
    ]
    return Group(*(Group(Text(), part) for part in parts))


def _when_empty(nodes: Sequence[Node], steps: int, maintenance: Iterable[MaintenanceSteps]) -> Ints:
    states = [KINDS.index(IDLE if node.state == "up" else node.state) for node in nodes]
    kind = np.repeat(np.array(states, dtype=np.int64)[:, None], steps, axis=1)
    for window in maintenance:
        named = set(window.nodes)
        rows = [row for row, node in enumerate(nodes) if node.name in named and node.state != "failed"]
        kind[rows, max(0, window.start) : max(0, window.end)] = KINDS.index("maintenance")
    return np.repeat(kind, [node.gpus for node in nodes], axis=0)


def _grid(problem: Problem, plan: Plan, width: int) -> Text:
    grid = grid_of(problem, plan)
    rows = _rows(problem, grid)
    margin = min(LONGEST_LABEL, max((len(label) for label, _ in rows), default=0)) + 1
    stride = math.ceil(problem.horizon_steps / max(TICK_COLUMNS, width - margin))
    steps = range(0, problem.horizon_steps, stride)
    ticks = (f"{step * problem.step_hours:.4g}h".ljust(TICK_COLUMNS) for step in steps[::TICK_COLUMNS])
    text = Text(" " * margin + "".join(ticks)[: width - margin].rstrip() + "\n")
    is_exact = len(rows) == len(grid.gpus) and stride == 1
    shown = set()
    for label, gpus in rows:
        text.append(printable(label)[1 - margin :].ljust(margin))
        for step in steps:
            kind = _commonest(grid.kind[gpus, step : step + stride])
            holders = grid.holder[gpus.start]
            begins = is_exact and kind in JOB_KINDS and (step == 0 or holders[step] != holders[step - 1])
            text.append(LETTERS[kind].upper() if begins else LETTERS[kind], COLOURS[kind])
            shown.add(kind)
        text.append("\n")
    text.append("\n")
    text.append(Text("  ").join(Text(f"{LETTERS[k]} {NAMES[k]}", COLOURS[k]) for k in KINDS if k in shown))
    return text.append("\nA capital begins a job." if is_exact else "\nEach cell shows its commonest use.")


def _rows(problem: Problem, grid: PlanGrid) -> list[tuple[str, slice]]:
    """A row for each GPU, or else for each node, or else for each run of nodes."""
    if len(grid.gpus) <= MOST_ROWS:
        return [(gpu, slice(row, row + 1)) for row, gpu in enumerate(grid.gpus)]
    nodes, rows = problem.nodes, []
    first = list(accumulate((node.gpus for node in nodes), initial=0))
    stride = math.ceil(len(nodes) / MOST_ROWS)
    for low in range(0, len(nodes), stride):
        high = min(low + stride, len(nodes))
        label = nodes[low].name + (f" +{high - low - 1}" if high - low > 1 else "")
        rows.append((label, slice(first[low], first[high])))
    return rows


def _commonest(kinds: Ints) -> str:
    return KINDS[np.bincount(kinds.ravel()).argmax()]


def _comparison(problem: Problem, plan: Plan, fifo: Plan) -> Table:
    ours, theirs = score(problem, plan), score(problem, fifo)
    points = 100 * (ours.utilization - theirs.utilization)
    gain = f"{ours.value / theirs.value - 1:+.1%}" if theirs.value else ""
    rows = [
        ("Utilization", f"{ours.utilization:.1%}", f"{theirs.utilization:.1%}", f"{points:+.1f} points"),
        ("Priority-weighted value", f"{ours.value:,.1f}", f"{theirs.value:,.1f}", gain),
        ("Unmet demand, GPU-hours", f"{ours.shortfall:,.1f}", f"{theirs.shortfall:,.1f}", ""),
        ("Objective", f"{ours.objective:,.1f}", f"{theirs.objective:,.1f}", ""),
        ("Jobs placed", f"{len(plan.jobs):,}", f"{len(fifo.jobs):,}", ""),
    ]
    headers = ["FIFO"] if plan.mode == "fifo" else [plan.mode, "FIFO", "Change"]
    table = Table("", box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*row[: 1 + len(headers)])
    return table


def _footnotes(problem: Problem, plan: Plan) -> list[Text]:
    notes = []
    if plan.bound is not None:
        notes.append(f"No plan can score above {plan.bound:,.1f}. This one is within {plan.gap:.2%} of that.")
    if stops := [f"{job.id} at step {job.stop}" for job in plan.jobs if job.stop is not None]:
        notes.append(f"Stopped to give GPUs back: {_first_few(stops)}")
    by_reason = defaultdict(list)
    for wait in sorted(plan.waits, key=lambda wait: wait.expected_start or 0):
        by_reason[wait.reason].append(wait)
    for reason, waits in list(by_reason.items())[:MOST_REASONS]:
        notes.append(
            f"{_first_few([wait.id for wait in waits])}: {_when(problem, waits)}\n{printable(reason)}"
        )
    if len(by_reason) > MOST_REASONS:
        notes.append("More jobs wait for other reasons. --json lists them all.")
    return [Text(note) for note in notes]


def _first_few(names: list[str]) -> str:
    more = f" and {len(names) - MOST_NAMED:,} more" if len(names) > MOST_NAMED else ""
    return printable(", ".join(names[:MOST_NAMED])) + more


def _when(problem: Problem, waits: list[Wait]) -> str:
    starts = [wait.expected_start for wait in waits if wait.expected_start is not None]
    if not starts:
        return "cannot start"
    span = sorted({min(starts), max(starts)})
    steps, hours = (" to ".join(f"{step * unit:g}" for step in span) for unit in (1, problem.step_hours))
    return f"{'planned' if span[-1] < problem.horizon_steps else 'expected'} in {hours} h (step {steps})"
