"""A plan as a picture: GPUs down the side, time along the bottom."""

import warnings
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from gpuplan.model.plan import Plan
from gpuplan.model.problem import Problem
from gpuplan.model.score import score
from gpuplan.model.units import HOUR, Instant, Ints
from gpuplan.reports.plan_grid import KINDS, NAMES, PlanGrid, grid_of

# From Okabe and Ito's palette, which colour-blind readers can tell apart. What is closed is grey.
COLOURS = ("#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#E69F00", "#F0F0F0", "#B0B0B0", "#606060", "#000000")
MOST_LABELS = 32
MOST_GPUS_IN_DETAIL = 128
LONGEST_LABEL = 28


def save_grid_chart(problem: Problem, plan: Plan, path: Path, start: Instant | None = None) -> None:
    """`start` is when step 0 begins. Given that, the axis shows the clock and step 0 is marked committed."""
    grid = grid_of(problem, plan)
    gpus, hours = len(grid.gpus), problem.horizon_steps * problem.step_hours
    figure = Figure(figsize=(12, min(9, 3 + gpus / 8)), dpi=130, layout="constrained")
    axes = figure.subplots()
    kinds = grid.kind if gpus <= MOST_GPUS_IN_DETAIL else _sorted_within_nodes(problem, grid)
    if gpus:
        edges = np.linspace(0, hours, problem.horizon_steps + 1), np.arange(gpus + 1)
        axes.pcolormesh(*edges, kinds, cmap=ListedColormap(COLOURS), vmin=-0.5, vmax=len(KINDS) - 0.5)
    axes.set(xlim=(0, hours), ylim=(max(1, gpus), 0))
    if gpus <= MOST_GPUS_IN_DETAIL:
        _outline_workloads(axes, grid, problem.step_hours)
    _label_rows(axes, problem, grid)
    _label_time(axes, start)

    keys: list[Artist] = [Patch(color=COLOURS[k], label=NAMES[KINDS[k]]) for k in np.unique(kinds)]
    keys += _mark_stops(axes, plan, grid, problem.step_hours)
    if start is not None:
        committed = Rectangle((0, 0), problem.step_hours, gpus, fill=False, lw=2, hatch="//", zorder=3)
        committed.set(label="committed", clip_on=False)
        keys.append(axes.add_patch(committed))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys) or 1, frameon=False)
    axes.set_title(
        f"{hours:g} hours on {gpus:,} GPUs: {score(problem, plan).utilization:.0%} utilization, "
        f"{len(plan.jobs):,} jobs placed, {len(plan.waiting):,} left waiting",
        loc="left",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(path, format="png")


def _first_rows(problem: Problem) -> list[int]:
    return list(accumulate((node.gpus for node in problem.nodes), initial=0))


def _sorted_within_nodes(problem: Problem, grid: PlanGrid) -> Ints:
    """Single GPUs are too thin to follow, so each node shows the share of each kind."""
    return np.vstack([np.sort(node, axis=0) for node in np.split(grid.kind, _first_rows(problem)[1:-1])])


def _outline_workloads(axes: Axes, grid: PlanGrid, step_hours: float) -> None:
    between_steps = np.argwhere(np.diff(grid.holder, axis=1)).tolist()
    between_gpus = np.argwhere(np.diff(grid.holder, axis=0)).tolist()
    edges = [[(step + 1, gpu), (step + 1, gpu + 1)] for gpu, step in between_steps]
    edges += [[(step, gpu + 1), (step + 1, gpu + 1)] for gpu, step in between_gpus]
    scaled = np.reshape(edges, (-1, 2, 2)) * (step_hours, 1)
    axes.add_collection(LineCollection(list(scaled), colors="white", linewidths=0.9))


def _mark_stops(axes: Axes, plan: Plan, grid: PlanGrid, step_hours: float) -> list[Artist]:
    stops = {gpu: job.stop * step_hours for job in plan.jobs if job.stop is not None for gpu in job.gpus}
    marks = [(stops[gpu], row + 0.5) for row, gpu in enumerate(grid.gpus) if gpu in stops]
    if not marks:
        return []
    hours, rows = zip(*marks, strict=True)
    return [axes.scatter(hours, rows, c="black", marker="x", label="stopped", clip_on=False, zorder=4)]


def _label_rows(axes: Axes, problem: Problem, grid: PlanGrid) -> None:
    first = _first_rows(problem)
    if len(grid.gpus) <= MOST_LABELS:
        rows = [(row + 0.5, gpu) for row, gpu in enumerate(grid.gpus)]
    else:
        rows = [(low + node.gpus / 2, node.name) for low, node in zip(first, problem.nodes, strict=False)]
    rows = rows[:: 1 + max(0, len(rows) - 1) // MOST_LABELS]
    labels = [label[-LONGEST_LABEL:] for _, label in rows]
    axes.set_yticks([row for row, _ in rows], labels, fontsize=8, parse_math=False)
    if len(problem.nodes) <= MOST_LABELS:
        axes.hlines(first[1:-1], *axes.get_xlim(), colors="#333333", linewidths=0.5, zorder=2.5)


def _label_time(axes: Axes, start: Instant | None) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(12, steps=[1, 2, 3, 6, 10]))
    if start is None:
        axes.set_xlabel("Hours from now")
    else:
        axes.xaxis.set_major_formatter(
            lambda hours, _: f"{datetime.fromtimestamp(start + hours * HOUR, UTC):%H:%M}"
        )
        axes.set_xlabel(f"UTC, from {datetime.fromtimestamp(start, UTC):%a %d %b %Y}")
