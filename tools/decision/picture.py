"""The example as a picture: two forecasts, two plans, and the step that is committed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from gpuplan.model.snapshot import ScaleService
from gpuplan.model.units import HOUR
from gpuplan.model.wording import gpu_count
from gpuplan.scheduler.state import Decision
from tools.decision.example import FORECASTS, SETTINGS, SNAPSHOT, Outcome, clock, runs

PATH = Path(__file__).parents[2] / "docs/images/decision.svg"
WIDTH, HEIGHT, LEFT, RIGHT, PLOT_WIDTH = 1000, 706, 74, 560, 412
HOURS, STEP_HOURS = SETTINGS.planning.horizon_hours, SETTINGS.step_seconds / HOUR
INK, SOFT, IDLE, SERVICE, SERVICE_INK = "#1d2433", "#5b6475", "#f1f3f7", "#f8dcb8", "#a35a00"
COLOURS = {"eval": "#1f8a7d", "embed": "#8e5bb5", "finetune": "#c2455f", "train": "#3b6fb6"}
GPUS = [gpu for node in SNAPSHOT.nodes for gpu in node.gpu_names()]


@dataclass(frozen=True)
class Axes:
    """A plot whose x is hours from now, and whose y runs from 0 at the bottom to `most`."""

    left: int
    top: int
    height: int
    most: float

    def x(self, hours: float) -> float:
        return self.left + min(hours, HOURS) / HOURS * PLOT_WIDTH

    def y(self, value: float) -> float:
        return self.top + self.height * (1 - value / self.most)

    def points(self, hours: Iterable[float], values: Iterable[float]) -> str:
        return " ".join(f"{self.x(h):.1f},{self.y(v):.1f}" for h, v in zip(hours, values, strict=True))

    def box(self, since: float, until: float, low: float, high: float, **style: object) -> str:
        x, y = self.x(since), self.y(high)
        return tag("rect", x=x, y=y, width=self.x(until) - x, height=self.y(low) - y, **style)

    def ticks(self, below: dict[float, str], beside: dict[float, str]) -> Iterator[str]:
        for hours, words in below.items():
            yield text(self.x(hours), self.y(0) + 17, words, SOFT, 12, "middle")
        for value, words in beside.items():
            yield text(self.left - 8, self.y(value) + 4, words, SOFT, 12, "end")


def tag(name: str, content: str = "", **attributes: object) -> str:
    values = {
        key: round(value, 1) if isinstance(value, float) else value for key, value in attributes.items()
    }
    listed = "".join(f' {key.replace("_", "-")}="{value}"' for key, value in values.items())
    return f"<{name}{listed}>{content}</{name}>" if content else f"<{name}{listed}/>"


def text(x: float, y: float, words: str, fill: str = INK, size: int = 13, anchor: str = "start") -> str:
    return tag("text", words, x=x, y=y, fill=fill, font_size=size, text_anchor=anchor)


def bold(words: str) -> str:
    return tag("tspan", words, font_weight="bold")


def heading(left: int, y: int, number: int, title: str, note: str) -> Iterator[str]:
    yield tag("circle", cx=left - 34, cy=y - 5, r=12, fill=INK)
    yield text(left - 34, y, bold(str(number)), "white", 14, "middle")
    yield text(left - 14, y, bold(title), size=15)
    yield text(left - 14, y + 19, note, SOFT)


def times_of_day() -> dict[float, str]:
    return {hours: clock(hours) for hours in range(0, int(HOURS) + 1, 4)}


def demand(axes: Axes, decision: Decision) -> Iterator[str]:
    steps = SETTINGS.horizon_steps
    hours = np.arange(steps + 1) * STEP_HOURS
    low, median, high = (FORECASTS.demand["chat"].quantile(q)[: steps + 1] for q in (0.02, 0.5, 0.98))
    floor = decision.drawing.floors["chat"][:steps]
    yield axes.box(0, HOURS, 0, axes.most, fill=IDLE)
    yield tag("polygon", points=axes.points([*hours, *hours[::-1]], [*low, *high[::-1]]), fill=SERVICE)
    yield tag("polyline", points=axes.points(hours, median), fill="none", stroke="#e8912d", stroke_width=2)
    stairs = axes.points(hours.repeat(2)[1:-1], floor.repeat(2))
    yield tag("polyline", points=stairs, fill="none", stroke=INK, stroke_width=1.5)
    yield text(axes.x(4.2), axes.y(floor.min() + 1), "floor", INK, 12, "middle")
    yield text(axes.x(16), axes.y(median.max() - 1.6), "median demand", SERVICE_INK, 12, "middle")
    yield text(axes.x(16), axes.y(high.max() + 0.7), "98th percentile", SERVICE_INK, 12, "middle")
    yield from axes.ticks(times_of_day(), {0: "0", 8: "8", 16: "16"})


def run_times(axes: Axes) -> Iterator[str]:
    hours = np.linspace(0, HOURS, 97)
    yield axes.box(0, HOURS, 0, axes.most, fill=IDLE)
    # Each name is written beside its curve, where the chance has fallen to this.
    labelled_at = {"eval": 0.12, "embed": 0.22, "finetune": 0.6, "train": 0.8}
    for job, curve in FORECASTS.run_times.items():
        points = axes.points(hours, curve.at(hours * HOUR))
        yield tag("polyline", points=points, fill="none", stroke=COLOURS[job], stroke_width=2)
        x, y = axes.x(curve.quantile(1 - labelled_at[job]) / HOUR), axes.y(labelled_at[job])
        shift, anchor = (-8, "end") if job == "eval" else (9, "start")
        yield text(x + shift, y, bold(job), COLOURS[job], 12, anchor)
    yield from axes.ticks({h: f"{h} h" for h in times_of_day()}, {0: "0%", 0.5: "50%", 1: "100%"})


def stretches(flags: Iterable[bool]) -> Iterator[tuple[int, int]]:
    """Where each run of true flags begins and ends."""
    for is_set, group in groupby(enumerate(flags), key=lambda pair: pair[1]):
        if is_set:
            indexes = [index for index, _ in group]
            yield indexes[0], indexes[-1] + 1


def plan(axes: Axes, decision: Decision) -> Iterator[str]:
    [service] = decision.drawing.plan.services
    yield axes.box(0, HOURS, 0, axes.most, fill=IDLE)
    rows = GPUS[::-1]  # The service's GPUs are at the bottom, as in the forecast above.
    for row, gpu in enumerate(rows):
        for first, last in stretches(gpu in held for held in service.gpus):
            since, until = first * STEP_HOURS, last * STEP_HOURS
            yield axes.box(since, until, row, row + 1, fill=SERVICE, shape_rendering="crispEdges")
    yield text(axes.x(5.7), axes.y(2.6), f"{bold(service.name)}, the service", SERVICE_INK, 13, "middle")
    yield tag("polyline", points=axes.points([0, HOURS], [8, 8]), stroke="white", stroke_width=1.5)
    for job, run in runs(decision).items():
        since = run.start * STEP_HOURS
        until = min(since + run.hours, HOURS)
        for low, high in stretches(gpu in run.gpus for gpu in rows):
            yield axes.box(since, until, low, high, fill=COLOURS[job], stroke="white", rx=3)
            yield text(axes.x((since + until) / 2), axes.y((low + high) / 2) + 4, job, "white", 11, "middle")
    yield from axes.ticks(times_of_day(), {12: "node-0", 4: "node-1"})


def summary(decision: Decision, cost: float) -> str:
    run = runs(decision)["finetune"]
    return f"Cost {cost:.0f}: finetune takes {run.hours:.0f} hours on {gpu_count(len(run.gpus))}."


def actions(top: int, decision: Decision) -> Iterator[str]:
    width = (RIGHT + PLOT_WIDTH - LEFT + 24) / len(decision.actions)
    for place, action in enumerate(decision.actions):
        gpus, x = gpu_count(sum(action.nodes.values())), LEFT - 14 + place * width
        if isinstance(action, ScaleService):
            words, fill, ink = f"Scale {bold(action.service)} to {gpus}", SERVICE, INK
        else:
            words, fill, ink = f"Start {bold(action.job_id)} on {gpus}", COLOURS[action.job_id], "white"
        yield tag("rect", x=x, y=top, width=width - 10, height=32, rx=6, fill=fill)
        yield text(x + width / 2 - 5, top + 21, words, ink, 13, "middle")


def svg(outcome: Outcome) -> str:
    proposal, committed = outcome.proposal, Axes(RIGHT, 352, 208, len(GPUS))
    title = f"One scheduling decision, at {clock(0)} on a synthetic cluster of {len(GPUS)} GPUs"
    parts = [
        tag("title", title),
        tag("rect", x=0.5, y=0.5, width=WIDTH - 1, height=HEIGHT - 1, rx=10, fill="white", stroke="#dde1e8"),
        text(28, 40, bold(title), size=19),
        *heading(
            LEFT,
            82,
            1,
            "Forecast the service's demand",
            "The GPUs that chat wants. Jobs may borrow above its floor.",
        ),
        *demand(Axes(LEFT, 116, 148, len(GPUS)), outcome.full),
        *heading(RIGHT, 82, 2, "Forecast each job's run time", "The chance that a job is still running."),
        *run_times(Axes(RIGHT, 116, 148, 1)),
        *heading(
            LEFT,
            318,
            3,
            "A heuristic plans the next 24 hours",
            summary(outcome.fast, proposal.heuristic_cost),
        ),
        *plan(Axes(LEFT, 352, 208, len(GPUS)), outcome.fast),
        *heading(RIGHT, 318, 4, "A MILP finds a cheaper plan", summary(outcome.full, proposal.cost)),
        *plan(committed, outcome.full),
        committed.box(0, STEP_HOURS, 0, len(GPUS), fill="none", stroke=INK, stroke_width=2),
        *heading(
            LEFT,
            618,
            5,
            f"Commit only the first {SETTINGS.step_minutes} minutes",
            "That is the outlined step. The rest is planned again, with fresh forecasts.",
        ),
        *actions(652, outcome.full),
    ]
    return tag(
        "svg",
        "\n".join(["", *parts, ""]),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        width=WIDTH,
        height=HEIGHT,
        font_family="Helvetica, Arial, sans-serif",
    )
