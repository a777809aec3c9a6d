"""The charts of a replay's page: the GPUs in use, and the length of the queue, over time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gpuplan.model.units import Floats, Instant
from gpuplan.reports.pages import DOWN, HEADROOM, JOBS, SERVING, UNMET, styled
from gpuplan.simulation.metrics import Trace

MOST_POINTS = 2000


def usage_chart(trace: Trace) -> Any:
    times = _times(trace)
    jobs = _total(times, [(a.started, a.ended or trace.end, a.gpus) for a in trace.attempts])
    served, spare, unmet = np.zeros((3, len(times)))
    for service in trace.settings.services:
        covered = trace.coverage(service)
        at = np.searchsorted(covered.edges, times, side="right") - 1
        met = (covered.wanted - covered.unmet)[at]
        served, spare, unmet = served + met, spare + covered.held[at] - met, unmet + covered.unmet[at]
    layers = [("Jobs", jobs, JOBS)]
    if trace.outages:
        layers.insert(0, ("Down", _gpus_down(trace, times), DOWN))
    if trace.settings.services:
        layers += [
            ("Serving", served, SERVING),
            ("Held, not needed", spare, HEADROOM),
            ("Unmet", unmet, UNMET),
        ]
    figure = go.Figure()
    for name, gpus, colour in layers:
        look = {"fillcolor": colour, "line": {"width": 0, "color": colour}}
        figure.add_scatter(x=_dates(times), y=gpus, name=name, stackgroup="gpus", **look)
    figure.add_hline(trace.gpus, line={"dash": "dot", "width": 1}, annotation_text=f"{trace.gpus} GPUs")
    return styled(figure, "GPUs")


def queue_chart(traces: Mapping[str, Trace]) -> Any:
    figure = go.Figure()
    for title, trace in traces.items():
        starts = {a.job.id: a.started for a in trace.attempts if a.outcome != "preempted"}
        times, judged = _times(trace), {job.id for job in trace.jobs}
        spans = [(job.submitted, starts.get(job.id, trace.end), 1) for job in trace.jobs]
        stopped = (a for a in trace.attempts if a.outcome == "preempted" and a.job.id in judged)
        waiting = _total(times, [*spans, *((a.started, a.ended or trace.end, -1) for a in stopped)])
        figure.add_scatter(x=_dates(times), y=waiting, name=title, line={"width": 1.5})
    return styled(figure, "Jobs waiting")


def _gpus_down(trace: Trace, times: Floats) -> Floats:
    down = np.zeros(len(times))
    for node in trace.settings.cluster_nodes():
        if spans := [(o.start, o.end, 1) for o in trace.outages if o.node == node.name]:
            down += node.gpus * (_total(times, spans) > 0)
    return down


def _times(trace: Trace) -> Floats:
    spacing = max(trace.settings.step_seconds / 2, (trace.end - trace.start) / MOST_POINTS)
    return np.arange(trace.start, trace.end, spacing)


def _dates(times: Floats) -> Any:
    return pd.to_datetime(times.round(), unit="s")


def _total(times: Floats, spans: Sequence[tuple[Instant, Instant, int]]) -> Floats:
    """The sum, at each time, of the amounts whose span covers it."""
    begins, ends, amounts = np.array(spans).reshape(-1, 3).T
    change = np.zeros(len(times) + 1)
    np.add.at(change, np.searchsorted(times, begins), amounts)
    np.add.at(change, np.searchsorted(times, ends), -amounts)
    return np.cumsum(change)[:-1]
