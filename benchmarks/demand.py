"""Demand forecasts on public traces, beside repeating last week: `python -m benchmarks.demand`.

Hourly values are forecast from every hour, by a model that is retrained each day on the days before.
The services of a bursty replay case, sampled every ten minutes, are forecast from every step.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import mean_pinball_loss

from gpuplan.config.services import ServiceSettings
from gpuplan.forecast.demand.backtesting import QUANTILE_COLUMNS, metrics
from gpuplan.forecast.demand.model import DemandForecaster, forecast
from gpuplan.forecast.demand.series import known_series
from gpuplan.forecast.demand.training import train
from gpuplan.ingest.jobs import to_times
from gpuplan.model.units import DAY, HOUR
from gpuplan.simulation.case import load_case

# The traces have no dates. BurstGPT's first day behaves as a Wednesday; ServeGen's weekdays are unknown.
WEDNESDAY = pd.Timestamp("2025-01-01T00:00Z").timestamp()
LEADS = {"1 h": (1, 1), "1 to 24 h": (1, 24), "1 to 7 days": (25, 168)}
UPPER = (0.9, 0.95, 0.98, 0.995)


@dataclass(frozen=True)
class Trace:
    name: str
    hourly: np.ndarray
    first_day: int
    least_gain: float | None = None
    least_coverage: float = 0.85


def traces(folder: Path) -> Iterator[Trace]:
    burst = pd.read_csv(folder / "burstgpt_hourly.csv").astype(float)
    yield Trace("BurstGPT conversation", burst["conversation"].to_numpy(), 28, least_gain=0.2)
    yield Trace("BurstGPT API", burst["api"].to_numpy(), 28)
    for size in ("large", "small"):
        rates = pd.read_csv(folder / f"servegen_m-{size}_10min.csv")
        hours = rates["t_seconds"] // HOUR
        yield Trace(f"ServeGen {size}", rates["rate"].groupby(hours).mean().to_numpy(), 8, 0.1, 0.8)
        if rates["rate"].all():
            continue
        # Its runs of zeros are probably gaps in the recording.
        recorded = rates["rate"].mask(rates["rate"] == 0).groupby(hours).mean()
        yield Trace(f"ServeGen {size}, zeros as gaps", recorded.to_numpy(), 8, 0.1, 0.8)


def rolling_forecasts(trace: Trace, boosted: bool) -> pd.DataFrame:
    hourly = trace.hourly
    times = to_times(pd.Series(WEDNESDAY + np.arange(len(hourly)) * HOUR))
    samples = pd.DataFrame({"time": times, "service": "trace", "gpus": hourly}).dropna()
    blocks, model = [], None
    for hour in range(trace.first_day * 24, len(hourly)):
        now = WEDNESDAY + hour * HOUR
        peak = int(np.nanmax(hourly[:hour]))
        service = ServiceSettings(name="trace", max_gpus=peak, swap_cap=peak)
        if boosted and now % DAY == 0:
            model = train(samples, [service], now, HOUR)
        ahead = np.arange(hour, min(hour + 168, len(hourly)))
        quantiles = forecast(model, samples, service, now, HOUR).quantiles[: len(ahead)]
        blocks.append(np.column_stack([ahead - hour + 1, hourly[ahead], hourly[ahead - 168], quantiles]))
    columns = ["lead", "actual", "last_week", *QUANTILE_COLUMNS.values()]
    return pd.DataFrame(np.concatenate(blocks), columns=columns).dropna(subset="actual")


def score(forecasts: pd.DataFrame, first: int, last: int) -> dict[str, float]:
    rows = forecasts[forecasts["lead"].between(first, last)]
    figures = metrics(rows)
    return {
        "error": figures["weighted_error"],
        "last week": figures["weighted_error_of_last_week"],
        "gain": 1 - figures["weighted_error"] / figures["weighted_error_of_last_week"],
        "P90": figures["p90_coverage"],
        "P98": figures["p98_coverage"],
        "P99.5": (rows["actual"] <= rows["p99.5"]).mean(),
        "loss": figures["loss"],
    }


def near_term(folder: Path) -> pd.DataFrame:
    """For each service of a replay case, how its upper quantiles did over the next two hours."""
    case = load_case(folder)
    services, step = case.settings.services, case.settings.step_seconds
    days, ahead = np.arange(case.start, case.end, DAY), np.arange(0, 2 * HOUR, step)
    models = [train(case.demand, services, day, step) for day in days]
    table = {}
    for service in services:
        truth, blocks = known_series(case.demand, service.name, case.end + step, step), []
        for day, model in zip(days, models, strict=True):
            rivals = [DemandForecaster(each, case.demand, service, step) for each in (model, None)]
            for now in np.arange(day, day + DAY, step):
                made = [rival.forecast(now) for rival in rivals]
                upper = [each.quantile(level)[: len(ahead)] for each in made for level in UPPER]
                # In a gap the service keeps its peak, whatever the model.
                if not made[0].warning:
                    blocks.append(np.column_stack([truth.at(now + ahead), *upper]))
        actual, *quantiles = pd.DataFrame(np.concatenate(blocks)).dropna().to_numpy().T
        losses = [mean_pinball_loss(actual, q, alpha=a) for q, a in zip(quantiles, UPPER * 2, strict=True)]
        boosted, plain = np.reshape(losses, (2, -1)).mean(axis=1) / actual.mean()
        coverage = {f"P{100 * a:g}": np.mean(actual <= q) for a, q in zip(UPPER, quantiles, strict=False)}
        table[service.name] = coverage | {"upper loss": boosted, "upper loss, no model": plain}
    return pd.DataFrame(table).T


def main() -> int:
    if not (reference := os.environ.get("GPUPLAN_REFERENCE_DATA")):
        print("Skipped: set GPUPLAN_REFERENCE_DATA to the folder with the public traces.")
        return 0
    table, missed = {}, []
    for trace in traces(Path(reference) / "data" / "demand"):
        boosted, plain = rolling_forecasts(trace, boosted=True), rolling_forecasts(trace, boosted=False)
        for label, leads in LEADS.items():
            table[trace.name, label] = score(boosted, *leads) | {
                "loss, no model": score(plain, *leads)["loss"]
            }
        day = table[trace.name, "1 to 24 h"]
        if trace.least_gain and not (
            day["gain"] >= trace.least_gain and trace.least_coverage <= day["P90"] <= 0.95
        ):
            missed.append(trace.name)
    print(pd.DataFrame(table).T.to_string(float_format="{:.3f}".format))
    print(near_term(Path(reference) / "suite" / "bursty-itp04").to_string(float_format="{:.4f}".format))
    print(f"Targets missed on: {'; '.join(missed)}" if missed else "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
