"""Forecasts that show what uncertainty costs: the truth, and the median taken for the truth."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gpuplan.domain.forecasts import DemandForecast, Forecasts
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.survival import SurvivalCurve
from gpuplan.domain.units import WEEK, Floats
from gpuplan.domain.workloads import Attempt
from gpuplan.history.jobs import to_instants
from gpuplan.replay.case import Case
from gpuplan.replay.foresight import Learned

# As sharp as a curve's knots can hold.
CERTAIN_SPREAD = 0.05


class Perfect:
    def __init__(self, case: Case) -> None:
        self._case = case
        run_seconds = zip(case.arrivals["id"], case.arrivals["run_seconds"], strict=True)
        self._curves = {job_id: _certain(seconds) for job_id, seconds in run_seconds}
        self._peaks = {service.name: _step_peaks(case, service.name) for service in case.settings.services}
        self._demand_from = lru_cache(maxsize=1)(self._demand)

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        return Forecasts(self._curves, self._demand_from(self._case.settings.step_start(snapshot.time)))

    def started(self, attempt: Attempt) -> None:
        pass

    def _demand(self, start: float) -> dict[str, DemandForecast]:
        step = self._case.settings.step_seconds
        first = round((start - self._case.settings.step_start(self._case.start)) / step)
        week = slice(first, first + int(WEEK // step))
        return {name: DemandForecast.certain(start, step, peaks[week]) for name, peaks in self._peaks.items()}


class Point(Learned):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._median_curve = lru_cache(maxsize=1 << 14)(lambda curve: _certain(curve.quantile(0.5)))
        self._median_demand = lru_cache(maxsize=64)(
            lambda forecast: DemandForecast.certain(
                forecast.start, forecast.step_seconds, forecast.quantile(0.5)
            )
        )

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        learned = super().forecasts(snapshot, ended)
        return Forecasts(
            {job_id: self._median_curve(curve) for job_id, curve in learned.run_times.items()},
            {name: self._median_demand(forecast) for name, forecast in learned.demand.items()},
        )


def _certain(seconds: float) -> SurvivalCurve:
    return SurvivalCurve.log_normal(max(seconds, 1.0), CERTAIN_SPREAD)


def _step_peaks(case: Case, service: str) -> Floats:
    """The most that is wanted in each step of the case and of the week after it."""
    step, own = case.settings.step_seconds, case.demand[case.demand["service"] == service].sort_values("time")
    starts = np.arange(case.settings.step_start(case.start), case.end + WEEK, step)
    times, gpus = to_instants(own["time"]).to_numpy(), own["gpus"].to_numpy()
    peaks = np.append(0.0, gpus)[np.searchsorted(times, starts, side="right")]
    inside = (starts[0] <= times) & (times < starts[-1])
    np.maximum.at(peaks, ((times[inside] - starts[0]) // step).astype(int), gpus[inside])
    return peaks
