"""A replay as one self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from gpuplan.domain.units import iso
from gpuplan.reporting.comparison import details, headline
from gpuplan.reporting.figures import Figures
from gpuplan.reporting.replay_charts import queue_chart, usage_chart
from gpuplan.reporting.trace import Trace

_PAGES = Environment(loader=PackageLoader("gpuplan.reporting"), autoescape=True, undefined=StrictUndefined)


def write_replay_page(
    traces: Mapping[str, Trace], figures: Mapping[str, Figures], findings: Sequence[str], path: Path
) -> None:
    """Both mappings are by the policy's title, and the first is the one that the page is about."""
    title, trace = next(iter(traces.items()))
    charts = {f"GPUs in use under {title}": usage_chart(trace), "The queue": queue_chart(traces)}
    page = _PAGES.get_template("replay.html").render(
        trace=trace,
        period=f"{iso(trace.start)} to {iso(trace.end)}",
        findings=findings,
        headline=headline(figures),
        details=details(figures),
        plotly=Markup(get_plotlyjs()),
        charts={
            name: Markup(
                chart.to_html(
                    full_html=False,
                    include_plotlyjs=False,
                    div_id=f"chart-{index}",
                    config={"displayModeBar": False},
                )
            )
            for index, (name, chart) in enumerate(charts.items())
        },
    )
    path.write_text(page, encoding="utf-8")
