"""Wait and unmet demand against cost."""

from collections.abc import Callable
from html import escape
from itertools import cycle
from typing import Any

import plotly.graph_objects as go

from gpuplan.reporting.size_findings import cluster, percent
from gpuplan.reporting.size_results import BASELINE, TITLES, Measured, Sizing, Trial

PLANNER_COLOURS = ("#3b6fb6", "#2a9d8f", "#8e5bb5", "#1d2433")
BASELINE_COLOUR = "#e8912d"
# Waits span orders of magnitude and reach zero, which a log axis cannot show.
SHORTEST_WAIT_HOURS = 0.01


def size_charts(sizing: Sizing) -> dict[str, Any]:
    targets = sizing.targets
    charts = {
        "Mean wait": _wait_chart(sizing, lambda found: found.mean_wait_hours, targets.mean_wait_hours),
        "P99 wait": _wait_chart(sizing, lambda found: found.p99_wait_hours, targets.p99_wait_hours),
    }
    if limits := set(targets.unmet_demand.values()):
        shared_limit = limits.pop() if len(limits) == 1 else None
        chart = _chart(sizing, lambda found: found.worst_unmet, shared_limit)
        title = "Unmet demand" + (" of the worst-served service" if len(targets.unmet_demand) > 1 else "")
        charts[title] = chart.update_yaxes(title="Share of demand", tickformat=".2%", rangemode="tozero")
    return charts


def _wait_chart(sizing: Sizing, wait: Callable[[Measured], float], target: float | None) -> Any:
    limit = None if target is None else max(target, SHORTEST_WAIT_HOURS)
    chart = _chart(sizing, lambda found: max(wait(found), SHORTEST_WAIT_HOURS), limit)
    return chart.update_yaxes(title="Hours", type="log", dtick="D2", minorloglabels="complete")


def _symbol(trial: Trial) -> str:
    if trial.measured and trial.measured.stranded:
        return "triangle-up-open"
    return "circle-open" if trial.misses else "circle"


def _chart(sizing: Sizing, value: Callable[[Measured], float], target: float | None) -> Any:
    figure, colours = go.Figure(), cycle(PLANNER_COLOURS)
    for policy, served in dict.fromkeys((trial.policy, trial.served) for trial in sizing.trials):
        points = [(t, t.measured) for t in sizing.of(policy) if t.served == served and t.measured]
        best = sizing.smallest(policy)
        name = TITLES[policy] + ("" if served is None else f", served: {percent(served)}")
        line = {"width": 1.5, "color": BASELINE_COLOUR if policy == BASELINE else next(colours)}
        # The legend would otherwise show the first point's symbol as the whole line's.
        figure.add_scatter(x=[None], y=[None], name=name, legendgroup=name, mode="lines", line=line)
        figure.add_scatter(
            x=[trial.cost for trial, _ in points],
            y=[value(measured) for _, measured in points],
            text=[escape(cluster(trial)) for trial, _ in points],
            name=name,
            legendgroup=name,
            showlegend=False,
            mode="lines+markers",
            cliponaxis=False,
            line=line,
            marker={
                "symbol": ["star" if trial is best else _symbol(trial) for trial, _ in points],
                "opacity": 1,
                "line": {"width": 1.5},
                "size": [17 if trial is best else 9 for trial, _ in points],
            },
        )
    if target is not None:
        costs = [trial.cost for trial in sizing.trials if trial.measured]
        dotted = {"dash": "dot", "width": 1.5, "color": "#5b6475"}
        figure.add_scatter(x=sorted(costs), y=[target] * len(costs), name="Target", mode="lines", line=dotted)
    return figure.update_layout(
        template="simple_white",
        height=340,
        margin={"l": 70, "r": 20, "t": 10, "b": 40},
        xaxis_title=f"Cost of the period, in {escape(sizing.cost_unit)}",
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
    )
