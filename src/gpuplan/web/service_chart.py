"""A service's chart: its demand and GPUs so far, then its forecast and planned GPUs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import pandas as pd

from gpuplan.controller.status.dashboard import ServiceTimeline
from gpuplan.model.units import DAY, Instant
from gpuplan.reports.plan_chart import TimeAxis

LEFT, RIGHT, TOP, BOTTOM = 50, 1190, 22, 160
MOST_POINTS = 600
Point: TypeAlias = tuple[Instant, float]


@dataclass(frozen=True, slots=True)
class ServiceChart:
    """The shapes of a service's chart. `paths` holds SVG path data, by the name of each line."""

    axis: TimeAxis
    top: float
    bottom: float
    levels: list[tuple[float, int]]
    paths: dict[str, str]


def service_chart(timeline: ServiceTimeline, step_seconds: float) -> ServiceChart:
    steps, times = timeline.steps, timeline.demand["time"]
    if steps:
        axis = TimeAxis(steps[0].time - DAY, steps[-1].time + step_seconds, LEFT, RIGHT)
    else:
        axis = TimeAxis(times.min(), max(times.max(), times.min() + step_seconds), LEFT, RIGHT)
    ahead = {
        name: _stairs(((step.time, getattr(step, name)) for step in steps), step_seconds)
        for name in ("p10", "p50", "p90", "gpus")
    }
    held = [] if timeline.held is None else zip(timeline.held["time"], timeline.held["gpus"], strict=True)
    lines = {
        "band": [ahead["p90"] + ahead["p10"][::-1]],
        "held": [_stairs(part, step_seconds) for part in _unbroken(held, 1.5 * step_seconds)],
        "planned": [ahead["gpus"]],
        "median": [ahead["p50"]],
        "demand": _demand(timeline.demand[times <= axis.end], axis, step_seconds),
    }
    highest = max((gpus for parts in lines.values() for part in parts for _, gpus in part), default=0)
    interval = _round_up(max(1, highest / 4))
    ceiling = interval * max(1, math.ceil(highest / interval))

    def y(gpus: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * gpus / ceiling, 1)

    def path(points: Sequence[Point]) -> str:
        # The last stroke has no length, so that a lone sample shows as a dot.
        return "M" + " ".join(f"{axis.x(time)},{y(gpus)}" for time, gpus in points) + "h0"

    paths = {name: "".join(path(part) for part in parts if part) for name, parts in lines.items()}
    levels = [(y(gpus), gpus) for gpus in range(0, ceiling + 1, interval)]
    return ServiceChart(axis, TOP, BOTTOM, levels, {name: data for name, data in paths.items() if data})


def _stairs(points: Iterable[Point], seconds: float) -> list[Point]:
    return [(time + offset, gpus) for time, gpus in points for offset in (0, seconds)]


def _demand(samples: pd.DataFrame, axis: TimeAxis, step_seconds: float) -> list[list[Point]]:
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
