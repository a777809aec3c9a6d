"""A replay as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuplan.domain.units import iso
from gpuplan.reporting.comparison import details, headline
from gpuplan.reporting.figures import Figures
from gpuplan.reporting.html_page import write_page
from gpuplan.reporting.replay_charts import queue_chart, usage_chart
from gpuplan.reporting.trace import Trace


def write_replay_page(
    traces: Mapping[str, Trace], figures: Mapping[str, Figures], findings: Sequence[str], path: Path
) -> None:
    """Both mappings are by the policy's title, and the first is the one that the page is about."""
    title, trace = next(iter(traces.items()))
    charts = {f"GPUs in use under {title}": usage_chart(trace), "The queue": queue_chart(traces)}
    write_page(
        "replay.html",
        path,
        charts,
        trace=trace,
        period=f"{iso(trace.start)} to {iso(trace.end)}",
        findings=findings,
        headline=headline(figures),
        details=details(figures),
    )
