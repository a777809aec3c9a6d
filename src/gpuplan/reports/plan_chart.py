"""A plan as an SVG chart, with GPUs down the side and time along the top.

This module works out the geometry, and `templates/plan_chart.html` turns it into SVG. The dashboard puts that
in its page. `save_plan_chart` puts it in a file of its own, for MLflow and the demo.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, tzinfo
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuplan.model.cluster import Node, by_pool
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Problem
from gpuplan.model.score import score
from gpuplan.model.units import DAY, HOUR, Instant, Ints
from gpuplan.model.wording import counted, printable
from gpuplan.reports.formatting import clock
from gpuplan.reports.plan_grid import IDLE, JOB_KINDS, KINDS, NAMES, PlanGrid, grid_of

# Lengths are in the units of a drawing that is 1,200 wide.
LEFT, RIGHT, TOP, GAP = 130, 1190, 44, 5
USUAL_HEIGHT = 384
LETTER_WIDTH, LINE_HEIGHT = 6.2, 11
MOST_TICKS = 12
MOST_GPUS, MOST_NODES, MOST_GPUS_ON_REQUEST = 64, 32, 512
# A file offers no choice of rows, so it keeps the finer ones for longer than the dashboard does.
MOST_GPUS_IN_FILE, MOST_NODES_IN_FILE = 128, 64

STYLES = Path(__file__).with_name("static") / "plan_chart.css"
_TEMPLATES = Environment(loader=PackageLoader("gpuplan.reports"), autoescape=True, undefined=StrictUndefined)


@dataclass(frozen=True, slots=True)
class PlanLayout:
    """A plan's grid, placed on nodes and in time: what a chart is drawn from.

    The rows of `grid` are the GPUs of `nodes`, which are sorted by pool. The first step is committed only if
    `applied`. `stops` has the step at which the plan stops a job, by GPU. A crowded plan has too many jobs
    to draw quickly, and its grid does not name them all.
    """

    nodes: list[Node]
    grid: PlanGrid
    start: Instant
    step_seconds: float
    applied: bool | None  # None if no cycle made the plan, and so no step is marked.
    stops: dict[str, int] = field(default_factory=dict)
    is_crowded: bool = False


@dataclass(frozen=True, slots=True)
class TimeAxis:
    """Time from left to right. Its labels are in `zone`, or else in this machine's time zone."""

    start: Instant
    end: Instant
    left: float
    right: float
    zone: tzinfo | None = None

    def x(self, time: Instant) -> float:
        return round(self.left + (self.right - self.left) * (time - self.start) / (self.end - self.start), 1)

    def holds(self, time: Instant) -> bool:
        return self.start <= time <= self.end

    def ticks(self) -> list[tuple[float, str]]:
        """The place and label of each tick. They fall on round hours, and midnight shows the date."""
        length = self.end - self.start
        fitting = (hours for hours in (1, 2, 3, 6, 12) if length / (hours * HOUR) <= MOST_TICKS)
        every = next(fitting, 24)
        quarters = range(math.ceil(self.start / 900) * 900, int(self.end), 900)  # Some zones are off by one.
        times = (datetime.fromtimestamp(quarter, UTC).astimezone(self.zone) for quarter in quarters)
        moments = [m for m in times if m.minute == 0 and m.hour % every == 0]
        return [
            (self.x(moment.timestamp()), f"{moment:%H:%M}" if moment.hour else f"{moment:%a %d %b}")
            for moment in moments[:: math.ceil(length / DAY / MOST_TICKS)]
        ]


@dataclass(frozen=True, slots=True)
class StepAxis(TimeAxis):
    """The axis of a problem that has no clock. It counts steps, and is labelled in hours from step 0."""

    step_hours: float = 1.0

    def ticks(self) -> list[tuple[float, str]]:
        every = 2 ** max(0, math.ceil(math.log2(self.end / MOST_TICKS)))
        return [(self.x(step), f"{step * self.step_hours:,.4g} h") for step in range(0, int(self.end), every)]


class ChartBlock(NamedTuple):
    """A rectangle of the chart. `box` is its x, y, width and height, and `title` is its tooltip."""

    box: tuple[float, float, float, float]
    kind: str
    job: str | None
    label: str
    label_x: float
    title: str


class ChartBand(NamedTuple):
    """The horizontal strip of one node or one pool."""

    name: str
    note: str
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class PlanChart:
    """The shapes of a plan's chart, ready for the template. `choices` are the values that `by` can take."""

    by: str
    choices: list[str]
    axis: TimeAxis
    top: float
    bottom: float
    bands: list[ChartBand]
    blocks: list[ChartBlock]
    stops: list[tuple[float, float]]
    legend: dict[str, str]


def save_plan_chart(problem: Problem, plan: Plan, path: Path, start: Instant, applied: bool = True) -> None:
    """Write the plan as an SVG file that needs nothing else. Step 0 begins at `start`; times are in UTC."""
    path.write_text(plan_svg(problem, plan, start, applied), encoding="utf-8")


def plan_svg(problem: Problem, plan: Plan, start: Instant | None = None, applied: bool = True) -> str:
    """The text of that file. With no `start`, time is in hours from step 0, and no step is committed."""
    nodes = sorted(problem.nodes, key=lambda node: node.pool)
    grid = grid_of(replace(problem, nodes=tuple(nodes)), plan)
    stops = {gpu: job.stop for job in plan.jobs if job.stop is not None for gpu in job.gpus}
    begins, step_length = (0.0, 1.0) if start is None else (start, problem.step_hours * HOUR)
    layout = PlanLayout(nodes, grid, begins, step_length, None if start is None else applied, stops)
    gpus = len(grid.gpus)
    by = "gpu" if gpus <= MOST_GPUS_IN_FILE else "node" if len(nodes) <= MOST_NODES_IN_FILE else "pool"
    chart = plan_chart(layout, by, begins, UTC)
    if start is None:
        axis = StepAxis(0, problem.horizon_steps, LEFT, RIGHT, step_hours=problem.step_hours)
        chart = replace(chart, axis=axis)
    svg = _TEMPLATES.get_template("plan_chart.svg").render(
        plan=chart,
        layout=layout,
        title=f"{problem.horizon_steps * problem.step_hours:g} hours on {gpus:,} GPUs: "
        f"{score(problem, plan).utilization:.0%} utilization, "
        f"{counted(len(plan.jobs), 'job')} placed, {len(plan.waiting):,} left waiting",
        start=None if start is None else datetime.fromtimestamp(start, UTC),
        styles=STYLES.read_text(encoding="utf-8"),
    )
    return printable(" ".join(svg.split()))


def plan_chart(layout: PlanLayout, by: str, now: Instant, zone: tzinfo | None = None) -> PlanChart:
    """Lay out the plan by "gpu", "node" or "pool". Any other `by` means the finest that fits on a screen.

    By GPU, each block is a workload. By node or pool, its height is the share of one kind of work.
    """
    grid = layout.grid
    gpus, steps = grid.kind.shape
    choices = ["gpu"] * (gpus <= MOST_GPUS_ON_REQUEST) + ["node", "pool"]
    if by not in choices and layout.is_crowded:
        by = "pool"
    elif by not in choices:
        by = "gpu" if gpus <= MOST_GPUS else "node" if len(layout.nodes) <= MOST_NODES else "pool"
    axis = TimeAxis(layout.start, layout.start + steps * layout.step_seconds, LEFT, RIGHT, zone)
    bands, blocks, first, y = [], list[ChartBlock](), 0, float(TOP)
    stops: list[tuple[float, float]] = []
    for name, note, size in _groups(layout, by):
        least = {"gpu": size * 7, "node": 14, "pool": 44}[by]
        band = ChartBand(name, note, y, round(max(least, min(USUAL_HEIGHT / gpus, 28) * size)))
        blocks += _blocks(layout, slice(first, first + size), by == "gpu", band, axis, now)
        stops += [
            (axis.x(layout.start + step * layout.step_seconds), round(y + (row + 0.5) * band.height / size))
            for row, step in enumerate(map(layout.stops.get, grid.gpus[first : first + size]))
            if step is not None
        ]
        bands.append(band)
        first, y = first + size, y + band.height + GAP
    legend = {KINDS[kind]: NAMES[KINDS[kind]] for kind in np.unique(grid.kind)}
    return PlanChart(by, choices, axis, TOP, y - GAP, bands, blocks, stops, legend)


def _groups(layout: PlanLayout, by: str) -> list[tuple[str, str, int]]:
    if by != "pool":
        return [(node.name, "" if node.state == "up" else node.state, node.gpus) for node in layout.nodes]
    sizes = {pool: sum(node.gpus for node in nodes) for pool, nodes in by_pool(layout.nodes).items()}
    return [(pool, f"{gpus:,} GPUs", gpus) for pool, gpus in sizes.items()]


def _blocks(
    layout: PlanLayout, rows: slice, by_gpu: bool, band: ChartBand, axis: TimeAxis, now: Instant
) -> Iterator[ChartBlock]:
    kinds = layout.grid.kind[rows]
    cells = kinds + len(KINDS) * layout.grid.holder[rows] if by_gpu else np.sort(kinds, axis=0)
    unit, labelled = band.height / max(1, len(kinds)), set[str]()
    marked_until = layout.start + layout.step_seconds * (layout.applied is not None)
    for (low, high, cell), first, last in _rectangles(cells):
        kind = KINDS[cell % len(KINDS)]
        if kind == IDLE:
            continue
        name = layout.grid.workloads[cell // len(KINDS)] if by_gpu else ""
        start, end = (layout.start + step * layout.step_seconds for step in (first, last))
        x, width, height = axis.x(start), axis.x(end) - axis.x(start), (high - low) * unit
        what = f"{name} ({NAMES[kind]})" if name else NAMES[kind]
        when = f"{clock(start, now)} to {clock(end, now)}{' or later' * (end == axis.end)}"
        label_x = max(x, axis.x(marked_until)) + 5  # Clear of the committed step.
        fits = height >= LINE_HEIGHT and label_x + len(name) * LETTER_WIDTH <= x + width
        label = name if fits and name not in labelled else ""
        labelled.add(label)
        yield ChartBlock(
            (x, round(band.y + low * unit, 2), round(width, 1), round(height, 2)),
            kind,
            name if name and kind in JOB_KINDS else None,
            label,
            label_x,
            f"{what}: {high - low:,} GPU{'s' * (high - low > 1)} of {band.name}, {when}",
        )


def _rectangles(cells: Ints) -> Iterator[tuple[tuple[int, int, int], int, int]]:
    """Each run of equal cells in a column, as (first row, end row, value), and the columns that repeat it."""
    since: dict[tuple[int, int, int], int] = {}
    for step, column in enumerate(cells.T):
        edges = [*np.flatnonzero(np.diff(column, prepend=-1)).tolist(), len(column)]
        runs = [(low, high, int(column[low])) for low, high in pairwise(edges)]
        going_on = {run: since.pop(run, step) for run in runs}
        yield from ((run, first, step) for run, first in since.items())
        since = going_on
    yield from ((run, first, cells.shape[1]) for run, first in since.items())
