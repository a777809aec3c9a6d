"""Writing a page that holds its own charts and scripts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

_PAGES = Environment(loader=PackageLoader("gpuplan.reporting"), autoescape=True, undefined=StrictUndefined)


def write_page(template: str, path: Path, charts: Mapping[str, Any], **values: Any) -> None:
    drawing = {"full_html": False, "include_plotlyjs": False, "config": {"displayModeBar": False}}
    drawn = {
        name: Markup(chart.to_html(div_id=f"chart-{index}", **drawing))
        for index, (name, chart) in enumerate(charts.items())
    }
    page = _PAGES.get_template(template).render(plotly=Markup(get_plotlyjs()), charts=drawn, **values)
    path.write_text(page, encoding="utf-8")
