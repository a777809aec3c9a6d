"""The plan as rectangles. By GPU each is a workload; by node or pool, the share of a kind of work."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gpuplan.domain.cluster import by_pool
from gpuplan.domain.units import Instant, Ints
from gpuplan.reporting.plan_grid import IDLE, JOB_KINDS, KINDS, NAMES
from gpuplan.reporting.status_words import clock
from gpuplan.runtime.status.board import Layout
from gpuplan.web.dashboard.axis import Axis

LEFT, RIGHT, TOP, GAP = 130, 1190, 44, 5
USUAL_HEIGHT = 384
MOST_GPUS, MOST_NODES, MOST_GPUS_ON_REQUEST = 64, 32, 512
LETTER_WIDTH, LINE_HEIGHT = 6.2, 11


class Block(NamedTuple):
    box: tuple[float, float, float, float]
    kind: str
    job: str | None
    label: str
    label_x: float
    title: str


class Band(NamedTuple):
    """A node or a pool."""

    name: str
    note: str
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class PlanPicture:
    by: str
    choices: list[str]
    axis: Axis
    top: float
    bottom: float
    bands: list[Band]
    blocks: list[Block]
    legend: dict[str, str]


def draw_plan(layout: Layout, by: str, now: Instant) -> PlanPicture:
    """If `by` is not among the choices, it is the finest that fits on a screen."""
    grid = layout.grid
    gpus, steps = grid.kind.shape
    choices = ["gpu"] * (gpus <= MOST_GPUS_ON_REQUEST) + ["node", "pool"]
    if by not in choices:
        by = "gpu" if gpus <= MOST_GPUS else "node" if len(layout.nodes) <= MOST_NODES else "pool"
    axis = Axis(layout.start, layout.start + steps * layout.step_seconds, LEFT, RIGHT)
    bands, blocks, first, y = [], list[Block](), 0, float(TOP)
    for name, note, size in _groups(layout, by):
        least = {"gpu": size * 7, "node": 14, "pool": 44}[by]
        band = Band(name, note, y, round(max(least, min(USUAL_HEIGHT / gpus, 28) * size)))
        blocks += _blocks(layout, slice(first, first + size), by == "gpu", band, axis, now)
        bands.append(band)
        first, y = first + size, y + band.height + GAP
    legend = {KINDS[kind]: NAMES[KINDS[kind]] for kind in np.unique(grid.kind)}
    return PlanPicture(by, choices, axis, TOP, y - GAP, bands, blocks, legend)


def _groups(layout: Layout, by: str) -> list[tuple[str, str, int]]:
    if by != "pool":
        return [(node.name, "" if node.state == "up" else node.state, node.gpus) for node in layout.nodes]
    sizes = {pool: sum(node.gpus for node in nodes) for pool, nodes in by_pool(layout.nodes).items()}
    return [(pool, f"{gpus:,} GPUs", gpus) for pool, gpus in sizes.items()]


def _blocks(
    layout: Layout, rows: slice, by_gpu: bool, band: Band, axis: Axis, now: Instant
) -> Iterator[Block]:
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
        yield Block(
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
