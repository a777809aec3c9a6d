"""Time along the top or bottom of a drawing, in the server's time zone.

The plan as rectangles. By GPU each is a workload; by node or pool, the share of a kind of work.

A service's demand and holding so far, and its forecast and planned holding from now on.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from gpuplan.controller.status.dashboard import PlanLayout, ServiceTimeline
from gpuplan.controller.status.text import clock, local
from gpuplan.model.cluster import by_pool
from gpuplan.model.units import DAY, HOUR, Instant, Ints
from gpuplan.reports.plan_grid import IDLE, JOB_KINDS, KINDS, NAMES

MOST_TICKS = 12

PLAN_LEFT, PLAN_RIGHT, PLAN_TOP, PLAN_GAP = 130, 1190, 44, 5
USUAL_HEIGHT = 384
MOST_GPUS, MOST_NODES, MOST_GPUS_ON_REQUEST = 64, 32, 512
LETTER_WIDTH, LINE_HEIGHT = 6.2, 11

SERVICE_LEFT, SERVICE_RIGHT, SERVICE_TOP, SERVICE_BOTTOM = 50, 1190, 22, 160
MOST_POINTS = 600
Point: TypeAlias = tuple[Instant, float]


@dataclass(frozen=True, slots=True)
class Axis:
    start: Instant
    end: Instant
    left: float
    right: float

    def x(self, time: Instant) -> float:
        return round(self.left + (self.right - self.left) * (time - self.start) / (self.end - self.start), 1)

    def holds(self, time: Instant) -> bool:
        return self.start <= time <= self.end

    def ticks(self) -> list[tuple[float, str]]:
        """On round hours. Midnight bears the date."""
        length = self.end - self.start
        fitting = (hours for hours in (1, 2, 3, 6, 12) if length / (hours * HOUR) <= MOST_TICKS)
        every = next(fitting, 24)
        quarters = range(math.ceil(self.start / 900) * 900, int(self.end), 900)  # Some zones are off by one.
        moments = [m for m in map(local, quarters) if m.minute == 0 and m.hour % every == 0]
        return [
            (self.x(moment.timestamp()), f"{moment:%H:%M}" if moment.hour else f"{moment:%a %d %b}")
            for moment in moments[:: math.ceil(length / DAY / MOST_TICKS)]
        ]


class ChartBlock(NamedTuple):
    box: tuple[float, float, float, float]
    kind: str
    job: str | None
    label: str
    label_x: float
    title: str


class ChartBand(NamedTuple):
    """A node or a pool."""

    name: str
    note: str
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class PlanChart:
    by: str
    choices: list[str]
    axis: Axis
    top: float
    bottom: float
    bands: list[ChartBand]
    blocks: list[ChartBlock]
    legend: dict[str, str]


def draw_plan(layout: PlanLayout, by: str, now: Instant) -> PlanChart:
    """If `by` is not among the choices, it is the finest that fits on a screen."""
    grid = layout.grid
    gpus, steps = grid.kind.shape
    choices = ["gpu"] * (gpus <= MOST_GPUS_ON_REQUEST) + ["node", "pool"]
    if by not in choices:
        by = "gpu" if gpus <= MOST_GPUS else "node" if len(layout.nodes) <= MOST_NODES else "pool"
    axis = Axis(layout.start, layout.start + steps * layout.step_seconds, PLAN_LEFT, PLAN_RIGHT)
    bands, blocks, first, y = [], list[ChartBlock](), 0, float(PLAN_TOP)
    for name, note, size in _groups(layout, by):
        least = {"gpu": size * 7, "node": 14, "pool": 44}[by]
        band = ChartBand(name, note, y, round(max(least, min(USUAL_HEIGHT / gpus, 28) * size)))
        blocks += _blocks(layout, slice(first, first + size), by == "gpu", band, axis, now)
        bands.append(band)
        first, y = first + size, y + band.height + PLAN_GAP
    legend = {KINDS[kind]: NAMES[KINDS[kind]] for kind in np.unique(grid.kind)}
    return PlanChart(by, choices, axis, PLAN_TOP, y - PLAN_GAP, bands, blocks, legend)


def _groups(layout: PlanLayout, by: str) -> list[tuple[str, str, int]]:
    if by != "pool":
        return [(node.name, "" if node.state == "up" else node.state, node.gpus) for node in layout.nodes]
    sizes = {pool: sum(node.gpus for node in nodes) for pool, nodes in by_pool(layout.nodes).items()}
    return [(pool, f"{gpus:,} GPUs", gpus) for pool, gpus in sizes.items()]


def _blocks(
    layout: PlanLayout, rows: slice, by_gpu: bool, band: ChartBand, axis: Axis, now: Instant
) -> Iterator[ChartBlock]:
    kinds = layout.grid.kind[rows]
    cells = kinds + len(KINDS) * layout.grid.holder[rows] if by_gpu else np.sort(kinds, axis=0)
    unit, labelled = band.height / max(1, len(kinds)), set[str]()
    for (low, high, cell), first, last in _rectangles(cells):
        kind = KINDS[cell % len(KINDS)]
        if kind == IDLE:
            continue
        name = layout.grid.workloads[cell // len(KINDS)] if by_gpu else ""
        start, end = (layout.start + step * layout.step_seconds for step in (first, last))
        x, width, height = axis.x(start), axis.x(end) - axis.x(start), (high - low) * unit
        what = f"{name} ({NAMES[kind]})" if name else NAMES[kind]
        when = f"{clock(start, now)} to {clock(end, now)}{' or later' * (end == axis.end)}"
        label_x = max(x, axis.x(layout.start + layout.step_seconds)) + 5  # Clear of the committed step.
        fits = height >= LINE_HEIGHT and label_x + len(name) * LETTER_WIDTH <= x + width
        label = name if fits and name not in labelled else ""
        labelled.add(label)
        yield ChartBlock(
            (x, round(band.y + low * unit, 2), round(width, 1), round(height, 2)),
            kind,
            name if by_gpu and kind in JOB_KINDS else None,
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


@dataclass(frozen=True, slots=True)
class ServiceChart:
    """`paths` are SVG path data, by what they show."""

    axis: Axis
    top: float
    bottom: float
    levels: list[tuple[float, int]]
    paths: dict[str, str]


def draw_service(course: ServiceTimeline, step_seconds: float) -> ServiceChart:
    steps, times = course.steps, course.demand["time"]
    if steps:
        axis = Axis(steps[0].time - DAY, steps[-1].time + step_seconds, SERVICE_LEFT, SERVICE_RIGHT)
    else:
        axis = Axis(times.min(), max(times.max(), times.min() + step_seconds), SERVICE_LEFT, SERVICE_RIGHT)
    ahead = {
        name: _stairs(((step.time, getattr(step, name)) for step in steps), step_seconds)
        for name in ("p10", "p50", "p90", "gpus")
    }
    held = [] if course.held is None else zip(course.held["time"], course.held["gpus"], strict=True)
    lines = {
        "band": [ahead["p90"] + ahead["p10"][::-1]],
        "held": [_stairs(part, step_seconds) for part in _unbroken(held, 1.5 * step_seconds)],
        "planned": [ahead["gpus"]],
        "median": [ahead["p50"]],
        "demand": _demand(course.demand[times <= axis.end], axis, step_seconds),
    }
    highest = max((gpus for parts in lines.values() for part in parts for _, gpus in part), default=0)
    interval = _round_up(max(1, highest / 4))
    ceiling = interval * max(1, math.ceil(highest / interval))

    def y(gpus: float) -> float:
        return round(SERVICE_BOTTOM - (SERVICE_BOTTOM - SERVICE_TOP) * gpus / ceiling, 1)

    def path(points: Sequence[Point]) -> str:
        # The last stroke has no length, so that a lone sample shows as a dot.
        return "M" + " ".join(f"{axis.x(time)},{y(gpus)}" for time, gpus in points) + "h0"

    paths = {name: "".join(path(part) for part in parts if part) for name, parts in lines.items()}
    levels = [(y(gpus), gpus) for gpus in range(0, ceiling + 1, interval)]
    return ServiceChart(
        axis, SERVICE_TOP, SERVICE_BOTTOM, levels, {name: data for name, data in paths.items() if data}
    )


def _stairs(points: Iterable[Point], seconds: float) -> list[Point]:
    return [(time + offset, gpus) for time, gpus in points for offset in (0, seconds)]


def _demand(samples: pd.DataFrame, axis: Axis, step_seconds: float) -> list[list[Point]]:
    """Where samples are too dense to draw, the highest stands for them, so that no burst is hidden."""
    width = (axis.end - axis.start) / MOST_POINTS
    peaks = samples.groupby(samples["time"] // width).agg({"time": "first", "gpus": "max"})
    usual = peaks["time"].diff().median() if len(peaks) > 1 else 0
    return _unbroken(zip(peaks["time"], peaks["gpus"], strict=True), 2.5 * max(step_seconds, usual))


def _unbroken(points: Iterable[Point], longest_gap: float) -> list[list[Point]]:
    """No line is drawn across a time of which nothing is known."""
    parts: list[list[Point]] = []
    for point in points:
        if not parts or point[0] - parts[-1][-1][0] > longest_gap:
            parts.append([])
        parts[-1].append(point)
    return parts


def _round_up(value: float) -> int:
    power: int = 10 ** math.floor(math.log10(value))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)
