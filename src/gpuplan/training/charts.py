"""Charts of how good a forecaster is, as image files."""

import math
import warnings
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

COLOUR = "#2f6fb3"
MOST_BARS = 30
LONGEST_LABEL = 40


def save_calibration_chart(calibration: pd.DataFrame, title: str, path: Path) -> None:
    figure = Figure(figsize=(5.5, 5.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1, label="perfectly calibrated")
    axes.plot(calibration["level"], calibration["observed"], color=COLOUR, marker="o", label="backtest")
    axes.set(title=title, xlabel="quantile of the forecast", ylabel="share of outcomes at or below it")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    _save(figure, path)


def save_bar_chart(values: Mapping[str, float], title: str, measure: str, path: Path) -> None:
    """The largest values, from the top down."""
    measured = [name for name, value in values.items() if math.isfinite(value)]
    names = sorted(measured, key=values.__getitem__)[-MOST_BARS:]
    figure = Figure(figsize=(7, 1.6 + 0.28 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(names)), [values[name] for name in names], color=COLOUR)
    axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), [name[:LONGEST_LABEL] for name in names], parse_math=False)
    axes.set(title=title, xlabel=measure if names else f"{measure}: too little history to tell", xmargin=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(path, dpi=120)
