"""The charts of a retrain's run. They are small SVG files, which MLflow can show."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuplan.model.wording import printable
from gpuplan.training.learners import Learner, Trained

# The most teams, kinds or services that an error is broken down by.
MOST_GROUPS = 30
MOST_BARS = 30
LONGEST_LABEL = 40
_TEMPLATES = Environment(loader=PackageLoader("gpuplan.training"), autoescape=True, undefined=StrictUndefined)


def save_charts(folder: Path, learner: Learner[Any], backtest: pd.DataFrame, model: Trained) -> None:
    """Draw the backtest's calibration, its error by team, kind or service, and the features' importance."""
    subject = f"{learner.forecaster.capitalize()} forecasts, {learner.origin} history"
    calibration = learner.calibration(backtest)
    save_calibration_chart(calibration, subject, folder / "calibration.svg")
    save_bar_chart(model.importance(), subject, "share of the gain", folder / "importance.svg")
    measure = learner.error.replace("_", " ")
    for column in learner.groups:
        table = _metrics_by(column, learner, backtest)
        table.reset_index().to_json(folder / f"error-by-{column}.json", orient="records", indent=1)
        errors = {str(name): row[learner.error] for name, row in table.iterrows()}
        save_bar_chart(errors, subject, measure, folder / f"error-by-{column}.svg")


def _metrics_by(column: str, learner: Learner[Any], backtest: pd.DataFrame) -> pd.DataFrame:
    names = backtest[column].fillna("").replace("", "(not stated)")
    largest = names.value_counts().index[:MOST_GROUPS]
    return pd.DataFrame([learner.metrics(backtest[names == name]) for name in largest], index=largest)


def save_calibration_chart(calibration: pd.DataFrame, title: str, path: Path) -> None:
    """Draw the share of outcomes that was `observed` at or below each quantile `level` of the forecast."""
    points = calibration[["level", "observed"]].dropna().to_numpy()
    _save_chart("calibration.svg", path, title=title, points=points)


def save_bar_chart(values: Mapping[str, float], title: str, measure: str, path: Path) -> None:
    """Draw the largest values as bars, from the top down. No value may be negative."""
    measured = [(name[:LONGEST_LABEL], value) for name, value in values.items() if math.isfinite(value)]
    bars = sorted(measured, key=lambda bar: -bar[1])[:MOST_BARS]
    _save_chart("bars.svg", path, title=title, measure=measure, bars=bars)


def _save_chart(template: str, path: Path, **values: object) -> None:
    svg = _TEMPLATES.get_template(template).render(values)
    path.write_text(printable(" ".join(svg.split())), encoding="utf-8")
