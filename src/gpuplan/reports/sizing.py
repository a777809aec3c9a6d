"""The report of `gpuplan size`: the smallest cluster that meets the targets, and the sizes tried."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from gpuplan.model.units import iso
from gpuplan.reports.formatting import TextTable, hours
from gpuplan.reports.pages import write_page
from gpuplan.reports.sizing_findings import (
    assumptions,
    cluster,
    conclusion,
    details,
    findings,
    percent,
    warnings,
)
from gpuplan.simulation.sizing import (
    BASELINE,
    CHECKPOINTED,
    PLANNER,
    TITLES,
    SizingResult,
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
        conclusion=conclusion(sizing),
        warnings=warnings(sizing),
        details=details(sizing),
        assumptions=assumptions(sizing),
        summary=summary_tables(sizing),
        tables=trial_tables(sizing),
        has_periods=len(sizing.periods) > 1,
        shortest_wait=SHORTEST_WAIT_HOURS,
    )


def write_size_json(sizing: SizingResult, path: Path) -> None:
    """`size.json` has a `version` and these fields.

    - `start`, `end`, `cost_unit`, `prices`, `targets`, `assumptions`, `today_gpus` and `synthetic` describe
      the question.
    - `conclusion`, `warnings` and `fidelity_warning` give the answer in words, and `findings` has every
      sentence.
    - `trials` are those of `fast` and `first-fit`, and `smallest` has the chosen one of each, or null.
    - `saving` is gpuplan's over first fit. It is null unless both have an answer.
    - `periods` has each period's `start`, `end`, `jobs`, `job_gpu_hours`, `carried_jobs` and `smallest_gpus`.
    - `left_out` has the `jobs` too large for today's cluster, their `most_gpus` and `share_of_gpu_hours`.
    - `limits` has the waits `measured` with unlimited GPUs, and the targets that even this `misses`.
    - `checkpointing` has its own `trials` and `smallest`, and their `saving` over `fast`.
    """
    policies = PLANNER, BASELINE
    by_period = {policy: sizing.smallest_by_period(policy) for policy in TITLES}
    periods = [
        asdict(period)
        | {"start": iso(period.start), "end": iso(period.end)}
        | {"smallest_gpus": {policy: (t := by_period[policy][index]) and t.gpus for policy in policies}}
        for index, period in enumerate(sizing.periods)
    ]
    document = {
        "version": SIZE_VERSION,
        "start": iso(sizing.start),
        "end": iso(sizing.end),
        "cost_unit": sizing.cost_unit,
        "targets": sizing.targets,
        "conclusion": conclusion(sizing),
        "warnings": warnings(sizing),
        "findings": findings(sizing),
        "synthetic": sizing.synthetic,
        "fidelity_warning": sizing.fidelity_warning,
        "assumptions": sizing.assumed,
        "prices": sizing.prices,
        "left_out": sizing.left_out,
        "today_gpus": sizing.today_gpus,
        "smallest": {policy: sizing.smallest(policy) for policy in policies},
        "saving": sizing.saving(PLANNER, BASELINE),
        "periods": periods,
        "limits": sizing.limits,
        "trials": [trial for trial in sizing.trials if trial.policy in policies],
        "checkpointing": {
            "smallest": sizing.smallest(CHECKPOINTED),
            "saving": sizing.saving(CHECKPOINTED, PLANNER),
            "trials": sizing.of(CHECKPOINTED),
        },
    }
    path.write_text(json.dumps(document, indent=2, default=asdict), encoding="utf-8")


def summary_tables(sizing: SizingResult) -> list[TextTable]:
    """The smallest cluster in each period, if there are several."""
    if not sizing.periods[1:]:
        return []
    policies = PLANNER, BASELINE
    smallest = [[*sizing.smallest_by_period(policy), sizing.smallest(policy)] for policy in policies]
    work = [(f"From {iso(p.start)}", p.jobs, p.job_gpu_hours) for p in sizing.periods]
    work.append(("Every period", sum(jobs for _, jobs, _ in work), sum(hours for _, _, hours in work)))
    rows = [
        (name, f"{jobs:,}", f"{gpu_hours:,.0f}", *(f"{t.gpus:,}" if t else "none" for t in trials))
        for (name, jobs, gpu_hours), *trials in zip(work, *smallest, strict=True)
    ]
    header = ("Period", "Jobs", "Job GPU-h", *(TITLES[policy] for policy in policies))
    note = "The smallest of the sizes tried that meets the targets. A size that was not tried may do too."
    return [TextTable("GPUs needed, by period", header, rows, note)]


def trial_tables(sizing: SizingResult, policies: Iterable[str] = TITLES) -> list[TextTable]:
    return [_table(sizing, policy) for policy in policies if sizing.of(policy)]


def _table(sizing: SizingResult, policy: str) -> TextTable:
    trials, best = sizing.of(policy), sizing.smallest(policy)
    rows = [
        {
            "Nodes": " + ".join(map(str, trial.nodes.values())),
            "GPUs": f"{trial.gpus:,}",
            f"Cost, {sizing.cost_unit}": f"{trial.cost:,.0f}",
            **({} if trial.served is None else {"Served aim": percent(trial.served)}),
            **_figures(trial, with_unmet=bool(sizing.targets.unmet_demand)),
            "Meets targets": "smallest" if trial is best else _verdict(trial),
        }
        for trial in trials
    ]
    unusable = [t for t in trials if not t.measured or t.measured.stranded]
    notes = (
        ["Cost is for all the periods, and each other figure is the worst period's."]
        if sizing.periods[1:]
        else []
    )
    notes += dict.fromkeys(f"{cluster(trial)}: {_why_unusable(trial)}." for trial in unusable)
    return TextTable(TITLES[policy], list(rows[0]), [list(row.values()) for row in rows], " ".join(notes))


def _why_unusable(trial: SizingTrial) -> str:
    stranding = (p.misses[0] for p in trial.periods if trial.measured and p.measured and p.measured.stranded)
    return next(stranding, trial.misses[0])


def _verdict(trial: SizingTrial) -> str:
    if not trial.misses:
        return "yes"
    met = sum(not period.misses for period in trial.periods)
    return f"{met} of {len(trial.periods)}" if met else "no"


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
    """Wait and unmet demand against size."""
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


def _by_cost(sizing: SizingResult) -> bool:
    """Only where node groups may differ in price does cost say more than a count of GPUs."""
    return sizing.is_priced and len(sizing.trials[0].nodes) > 1


def _across(sizing: SizingResult, trial: SizingTrial) -> float:
    return trial.cost if _by_cost(sizing) else trial.gpus


def _chart(sizing: SizingResult, value: Callable[[TrialMetrics], float], target: float | None) -> Any:
    figure, colours = go.Figure(), cycle(PLANNER_COLOURS)
    for policy, served in dict.fromkeys((trial.policy, trial.served) for trial in sizing.trials):
        points = [(t, t.measured) for t in sizing.of(policy) if t.served == served and t.measured]
        best = sizing.smallest(policy)
        name = TITLES[policy] + ("" if served is None else f", served: {percent(served)}")
        line = {"width": 1.5, "color": BASELINE_COLOUR if policy == BASELINE else next(colours)}
        line["dash"] = "dash" if policy == CHECKPOINTED else "solid"
        # The legend would otherwise show the first point's symbol as the whole line's.
        figure.add_scatter(x=[None], y=[None], name=name, legendgroup=name, mode="lines", line=line)
        figure.add_scatter(
            x=[_across(sizing, trial) for trial, _ in points],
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
        sizes = [_across(sizing, trial) for trial in sizing.trials if trial.measured]
        dotted = {"dash": "dot", "width": 1.5, "color": "#5b6475"}
        figure.add_scatter(x=sorted(sizes), y=[target] * len(sizes), name="Target", mode="lines", line=dotted)
    return figure.update_layout(
        template="simple_white",
        height=340,
        margin={"l": 70, "r": 20, "t": 10, "b": 40},
        xaxis_title=f"Cost of the period, in {escape(sizing.cost_unit)}" if _by_cost(sizing) else "GPUs",
        legend={"orientation": "h", "y": 1.02, "yanchor": "bottom"},
    )
