"""Charts of how good a forecaster is, as small SVG files that MLflow can show."""

import math
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuplan.model.wording import printable

MOST_BARS = 30
LONGEST_LABEL = 40
_TEMPLATES = Environment(loader=PackageLoader("gpuplan.training"), autoescape=True, undefined=StrictUndefined)


def save_calibration_chart(calibration: pd.DataFrame, title: str, path: Path) -> None:
    """Draw the share of outcomes that was `observed` at or below each quantile `level` of the forecast."""
    _save("calibration.svg", path, title=title, points=calibration[["level", "observed"]].dropna().to_numpy())


def save_bar_chart(values: Mapping[str, float], title: str, measure: str, path: Path) -> None:
    """Draw the largest values as bars, from the top down. No value may be negative."""
    measured = [(name[:LONGEST_LABEL], value) for name, value in values.items() if math.isfinite(value)]
    bars = sorted(measured, key=lambda bar: -bar[1])[:MOST_BARS]
    _save("bars.svg", path, title=title, measure=measure, bars=bars)


def _save(template: str, path: Path, **values: object) -> None:
    svg = _TEMPLATES.get_template(template).render(values)
    path.write_text(printable(" ".join(svg.split())), encoding="utf-8")
