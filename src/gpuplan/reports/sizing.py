"""The report of `gpuplan size`: the smallest cluster that meets the targets, and the sizes tried."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from gpuplan.model.units import iso
from gpuplan.reports.formatting import TextTable
from gpuplan.reports.pages import write_page
from gpuplan.reports.replay_findings import hours
from gpuplan.simulation.sizing import (
    BASELINE,
    PLANNER,
    TITLES,
    SizingResult,
    SizingTargets,
    SizingTrial,
    TrialMetrics,
)

SIZE_VERSION = 1

PLANNER_COLOURS = ("#3b6fb6", "#2a9d8f", "#8e5bb5", "#1d2433")
BASELINE_COLOUR = "#e8912d"
# Waits span orders of magnitude and reach zero, which a log axis cannot show.
SHORTEST_WAIT_HOURS = 0.01


def write_size_page(sizing: SizingResult, path: Path) -> None:
    charts = _size_charts(sizing) if any(trial.measured for trial in sizing.trials) else {}
    write_page(
        "size.html",
        path,
        charts,
        period=f"{iso(sizing.start)} to {iso(sizing.end)}",
        findings=findings(sizing),
        tables=tables(sizing),
        shortest_wait=SHORTEST_WAIT_HOURS,
    )


def write_size_json(sizing: SizingResult, path: Path) -> None:
    document = {
        "version": SIZE_VERSION,
        "start": iso(sizing.start),
        "end": iso(sizing.end),
        "cost_unit": sizing.cost_unit,
        "targets": asdict(sizing.targets),
        "findings": findings(sizing),
        "smallest": {policy: (best := sizing.smallest(policy)) and asdict(best) for policy in TITLES},
        "trials": [asdict(trial) for trial in sizing.trials],
    }
    path.write_text(json.dumps(document, indent=2), encoding="utf-8")


def findings(sizing: SizingResult) -> list[str]:
    """The answer in sentences: the targets, the smallest cluster under each policy, and the saving."""
    answers = [f"{title}: {' '.join(_answer(sizing, policy))}" for policy, title in TITLES.items()]
    return [_targets(sizing.targets), *answers, *_difference(sizing), *sizing.notes]


def tables(sizing: SizingResult) -> list[TextTable]:
    return [_table(sizing, policy) for policy in TITLES]


def _cluster(trial: SizingTrial) -> str:
    return f"{trial.gpus:,} GPUs ({', '.join(f'{n} × {group}' for group, n in trial.nodes.items())})"


def _percent(share: float) -> str:
    return f"{share * 100:g}%"


def _targets(targets: SizingTargets) -> str:
    waits = {"mean wait": targets.mean_wait_hours, "P99 wait": targets.p99_wait_hours}
    limits = [f"{name} at most {most:g} h" for name, most in waits.items() if most is not None]
    limits += [f"unmet demand of {name} at most {_percent(x)}" for name, x in targets.unmet_demand.items()]
    return f"Targets: {'; '.join(limits)}."


def _answer(sizing: SizingResult, policy: str) -> Iterator[str]:
    trials, best = sizing.of(policy), sizing.smallest(policy)
    if not best:
        largest = min(trials, key=lambda trial: (-trial.gpus, len(trial.misses)))
        yield "no cluster tried meets the targets."
        yield f"The largest, {_cluster(largest)}, misses: {'; '.join(largest.misses)}."
        return
    aim = "" if best.served is None else f", with served: {_percent(best.served)}"
    yield f"the smallest cluster that meets the targets is {_cluster(best)}{aim}."
    if smaller := [trial for trial in trials if best.contains(trial) and trial.nodes != best.nodes]:
        yield f"The next smaller tried, {_cluster(smaller[-1])}, does not."
    else:
        yield "No smaller one was tried, and one may do: give --nodes lower counts."
    passing = [trial.nodes for trial in trials if not trial.misses]
    if larger := [trial for trial in trials if trial.contains(best) and trial.nodes not in passing]:
        missing = " and ".join(dict.fromkeys(map(_cluster, larger)))
        yield f"Results are not monotonic: the targets are missed again at {missing}, so this may be luck."


def _difference(sizing: SizingResult) -> Iterator[str]:
    ours, theirs = sizing.smallest(PLANNER), sizing.smallest(BASELINE)
    if not ours or not theirs:
        return
    if saved := theirs.cost - ours.cost:
        yield (
            f"Of the sizes tried, gpuplan's cluster costs {abs(saved):,.0f} {sizing.cost_unit} "
            f"{'less' if saved > 0 else 'more'} over the period: {ours.cost:,.0f} against {theirs.cost:,.0f}."
        )
    else:
        yield "Of the sizes tried, gpuplan's cluster costs the same as the baseline's."


def _table(sizing: SizingResult, policy: str) -> TextTable:
    trials, best = sizing.of(policy), sizing.smallest(policy)
    rows = [
        {
            "Nodes": " + ".join(map(str, trial.nodes.values())),
            "GPUs": f"{trial.gpus:,}",
            f"Cost, {sizing.cost_unit}": f"{trial.cost:,.0f}",
            **({} if trial.served is None else {"Served aim": _percent(trial.served)}),
            **_figures(trial, with_unmet=bool(sizing.targets.unmet_demand)),
            "Meets targets": "smallest" if trial is best else "no" if trial.misses else "yes",
        }
        for trial in trials
    ]
    unusable = [t for t in trials if not t.measured or t.measured.stranded]
    note = " ".join(dict.fromkeys(f"{_cluster(trial)}: {trial.misses[0]}." for trial in unusable))
    return TextTable(TITLES[policy], list(rows[0]), [list(row.values()) for row in rows], note)


def _figures(trial: SizingTrial, with_unmet: bool) -> dict[str, str]:
    found = trial.measured
    at_least = "≥ " if found and found.stranded else ""
    return {
        "Mean wait": at_least + hours(found.mean_wait_hours) if found else "-",
        "P99 wait": at_least + hours(found.p99_wait_hours) if found else "-",
        **({"Unmet demand": f"{found.worst_unmet:.2%}" if found else "-"} if with_unmet else {}),
        "Waiting at end": f"{found.waiting_at_end:,}" if found else "-",
    }


def _size_charts(sizing: SizingResult) -> dict[str, Any]:
    """Wait and unmet demand against cost."""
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


def _wait_chart(sizing: SizingResult, wait: Callable[[TrialMetrics], float], target: float | None) -> Any:
    limit = None if target is None else max(target, SHORTEST_WAIT_HOURS)
    chart = _chart(sizing, lambda found: max(wait(found), SHORTEST_WAIT_HOURS), limit)
    return chart.update_yaxes(title="Hours", type="log", dtick="D2", minorloglabels="complete")


def _symbol(trial: SizingTrial) -> str:
    if trial.measured and trial.measured.stranded:
        return "triangle-up-open"
    return "circle-open" if trial.misses else "circle"


def _chart(sizing: SizingResult, value: Callable[[TrialMetrics], float], target: float | None) -> Any:
    figure, colours = go.Figure(), cycle(PLANNER_COLOURS)
    for policy, served in dict.fromkeys((trial.policy, trial.served) for trial in sizing.trials):
        points = [(t, t.measured) for t in sizing.of(policy) if t.served == served and t.measured]
        best = sizing.smallest(policy)
        name = TITLES[policy] + ("" if served is None else f", served: {_percent(served)}")
        line = {"width": 1.5, "color": BASELINE_COLOUR if policy == BASELINE else next(colours)}
        # The legend would otherwise show the first point's symbol as the whole line's.
        figure.add_scatter(x=[None], y=[None], name=name, legendgroup=name, mode="lines", line=line)
        figure.add_scatter(
            x=[trial.cost for trial, _ in points],
            y=[value(measured) for _, measured in points],
            text=[escape(_cluster(trial)) for trial, _ in points],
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
