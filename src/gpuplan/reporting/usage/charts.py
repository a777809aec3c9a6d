"""The usage report's charts."""

import html
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gpuplan.domain.units import HOUR
from gpuplan.reporting.replay_charts import DOWN, HEADROOM, JOBS, SERVING, styled
from gpuplan.reporting.usage.ledger import Ledger
from gpuplan.reporting.usage.load import step_edges
from gpuplan.reporting.usage.parts import Evidence

MOST_POINTS, MOST_BARS, LONGEST_LABEL = 400, 12, 30
BUSY, NOT_BUSY = "#2e7d5b", "#e4a6a1"


def allocation_chart(evidence: Evidence, ledger: Ledger) -> Any:
    edges, pools = step_edges(evidence), ledger.pools
    firsts = np.arange(0, len(edges) - 1, -(-len(edges) // MOST_POINTS))
    bounds = np.append(edges[firsts], edges[-1])
    times = pd.to_datetime(bounds.round(), unit="s", utc=True).tz_convert(evidence.zone).tz_localize(None)
    layers = [
        ("Jobs", [pool.jobs for pool in pools], JOBS),
        ("Serving", [pool.serving.sum(axis=0) for pool in pools], SERVING),
        ("Held by services above demand", [pool.above_demand.sum(axis=0) for pool in pools], HEADROOM),
        ("Idle", [pool.idle for pool in pools], "#e6e9ee"),
    ]
    figure = go.Figure()
    for name, hours, colour in layers:
        gpus = (np.add.reduceat(np.sum(hours, axis=0), firsts) * HOUR / np.diff(bounds)).round(1)
        if gpus.any():
            look = {"fillcolor": colour, "line": {"width": 0, "color": colour, "shape": "hv"}}
            figure.add_scatter(x=times, y=np.append(gpus, gpus[-1]), name=name, stackgroup="gpus", **look)
    return styled(figure, "GPUs").update_layout(xaxis_title=evidence.zone)


def team_chart(ledger: Ledger) -> Any:
    sums = (
        ledger.lines.groupby("team")[["gpu_hours", "sampled", "busy"]].sum().nlargest(MOST_BARS, "gpu_hours")
    )
    layers = [
        ("Busy", sums["busy"], BUSY),
        ("Allocated, not busy", sums["sampled"] - sums["busy"], NOT_BUSY),
        ("Allocated, no samples", sums["gpu_hours"] - sums["sampled"], DOWN),
    ]
    places = list(range(len(sums)))
    bars = [
        go.Bar(x=hours.round(1), y=places, name=name, marker_color=colour, orientation="h")
        for name, hours, colour in layers
        if hours.sum() > 1e-6
    ]
    # Plotly reads some tags in a label.
    labels = [html.escape(team[:LONGEST_LABEL], quote=False) for team in sums.index]
    return styled(go.Figure(bars), "").update_layout(
        barmode="stack",
        height=120 + 28 * len(sums),
        hovermode="y unified",
        xaxis_title="GPU-hours",
        yaxis={"tickvals": places, "ticktext": labels, "autorange": "reversed"},
    )
