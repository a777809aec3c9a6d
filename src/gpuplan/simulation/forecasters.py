"""Where a replay's forecasts come from: the product's own models, or an oracle that knows the future."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np
import pandas as pd

from gpuplan.forecast import demand, run_time
from gpuplan.forecast.arrivals import forecast_arrivals, last_refresh
from gpuplan.ingest.jobs import job_specs, job_table, to_instants
from gpuplan.model.forecasts import ArrivalClass, DemandForecast, Forecasts, SurvivalCurve
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, WEEK, Floats, Instant
from gpuplan.simulation.case import Case

RETRAIN_EVERY = DAY

# As sharp as a curve's knots can hold.
CERTAIN_SPREAD = 0.05


class ReplayForecaster(Protocol):
    """A source of forecasts for a replay, which is told what has happened as the replay goes on."""

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        """Called at each event, in time order, with the attempts that have ended since the last."""

    def started(self, attempt: Attempt) -> None: ...


class NoForecasts:
    """No forecasts at all, for a policy that reads none when none is to be written either."""

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        return Forecasts({}, {})

    def started(self, attempt: Attempt) -> None:
        pass


class _JobLog:
    """The job table as the replay has made it so far, and the arrivals that it forecasts."""

    def __init__(self, case: Case) -> None:
        self._finished = case.history
        self._newly_finished: list[Attempt] = []
        self._arrivals: dict[Instant, tuple[ArrivalClass, ...]] = {}

    def add(self, ended: Sequence[Attempt]) -> None:
        self._newly_finished += ended

    def table(self, snapshot: Snapshot) -> pd.DataFrame:
        added = job_table([*self._newly_finished, *snapshot.running], snapshot.waiting, snapshot.time)
        jobs = pd.concat([self._finished, added], ignore_index=True)
        self._finished = jobs.iloc[: len(self._finished) + len(self._newly_finished)]
        self._newly_finished = []
        return jobs

    def arrivals(self, snapshot: Snapshot) -> tuple[ArrivalClass, ...]:
        if (refresh := last_refresh(snapshot.time)) not in self._arrivals:
            self._arrivals = {refresh: forecast_arrivals(self.table(snapshot), refresh)}
        return self._arrivals[refresh]


class LearnedRunTimes:
    """The product's run-time forecaster, told only what has happened so far, and retrained daily."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._forecaster = run_time.RunTimeForecaster(None, case.history, case.start)
        self._curves: dict[str, SurvivalCurve] = {}
        self._refresh_at: dict[str, Instant] = {}
        self._log = _JobLog(case)
        self._history_to_end = _ending_later(case)
        self._retrain_at = case.start
        self._step_start: Instant | None = None

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        now = snapshot.time
        self._learn_of(ended, now)
        due = [job for job in snapshot.waiting if job.id not in self._curves]
        for job in due:
            self._forecaster.submitted(job)
        if now >= self._retrain_at:
            self._retrain(snapshot)
        if (step_start := self._case.settings.step_start(now)) != self._step_start:
            self._step_start = step_start
            present = [*snapshot.waiting, *(attempt.job for attempt in snapshot.running)]
            due += [job for job in present if self._refresh_at.get(job.id, now + 1) <= now]
        self._forecast_run_times(due, now)
        return Forecasts(self._curves, {})

    def started(self, attempt: Attempt) -> None:
        self._forecaster.started(attempt)

    def _learn_of(self, ended: Sequence[Attempt], now: Instant) -> None:
        while self._history_to_end and self._history_to_end[-1][0] <= now:
            self._forecaster.ended(self._history_to_end.pop()[1])
        for attempt in ended:
            self._forecaster.ended(attempt)
            del self._curves[attempt.job.id], self._refresh_at[attempt.job.id]
        self._log.add(ended)

    def _forecast_run_times(self, jobs: Sequence[JobSpec], now: Instant) -> None:
        """Each is forecast again when its age has doubled, as its siblings will have shown more by then."""
        for job, curve in zip(jobs, self._forecaster.forecast(jobs, now), strict=True):
            self._curves[job.id] = curve
            self._refresh_at[job.id] = now + (now - job.submitted)

    def _retrain(self, snapshot: Snapshot) -> None:
        now = snapshot.time
        self._forecaster.model = run_time.train(self._log.table(snapshot), now)
        self._retrain_at = now + RETRAIN_EVERY


class LearnedForecasts(LearnedRunTimes):
    """The product's run-time and demand forecasters, retrained daily."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._demand_model: demand.DemandModel | None = None
        self._demand: dict[str, DemandForecast] = {}

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        settings, samples, now = self._case.settings, self._case.demand, snapshot.time
        step = settings.step_seconds
        if now >= self._retrain_at:
            self._demand_model = demand.train(samples, settings.services, now, step)
        if settings.step_start(now) != self._step_start:
            model = self._demand_model
            self._demand = {s.name: demand.forecast(model, samples, s, now, step) for s in settings.services}
        run_times = super().forecasts(snapshot, ended).run_times
        return Forecasts(run_times, self._demand, arrivals=self._log.arrivals(snapshot))


def _ending_later(case: Case) -> list[tuple[Instant, Attempt]]:
    """The history's jobs that end during the replay, latest first."""
    ends = to_instants(case.history["submitted"]) + case.history["run_seconds"]
    late = case.history[ends > case.start]
    rows = zip(job_specs(late), ends[ends > case.start], late["attempt"], late["outcome"], strict=True)
    ending = [
        (end, Attempt(job, job.submitted, {}, number, end, outcome)) for job, end, number, outcome in rows
    ]
    return sorted(ending, key=lambda pair: -pair[0])


class Oracle:
    """The true run times and demand, which show what uncertainty costs. Arrivals are still forecast."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._log = _JobLog(case)
        run_seconds = zip(case.arrivals["id"], case.arrivals["run_seconds"], strict=True)
        self._curves = {job_id: _certain(seconds) for job_id, seconds in run_seconds}
        self._peaks = {service.name: _step_peaks(case, service.name) for service in case.settings.services}
        self._demand_from = lru_cache(maxsize=1)(self._demand)

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        self._log.add(ended)
        wanted = self._demand_from(self._case.settings.step_start(snapshot.time))
        return Forecasts(self._curves, wanted, arrivals=self._log.arrivals(snapshot))

    def started(self, attempt: Attempt) -> None:
        pass

    def _demand(self, start: float) -> dict[str, DemandForecast]:
        step = self._case.settings.step_seconds
        first = round((start - self._case.settings.step_start(self._case.start)) / step)
        week = slice(first, first + int(WEEK // step))
        return {name: DemandForecast.certain(start, step, peaks[week]) for name, peaks in self._peaks.items()}


class PointForecasts(LearnedForecasts):
    """The learned forecasts' medians, taken for the truth. They show what ignoring uncertainty costs."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._median_curve = lru_cache(maxsize=1 << 14)(lambda curve: _certain(curve.quantile(0.5)))
        self._median_demand = lru_cache(maxsize=64)(
            lambda learned: DemandForecast.certain(learned.start, learned.step_seconds, learned.quantile(0.5))
        )

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        learned = super().forecasts(snapshot, ended)
        return Forecasts(
            {job_id: self._median_curve(curve) for job_id, curve in learned.run_times.items()},
            {name: self._median_demand(forecast) for name, forecast in learned.demand.items()},
            arrivals=learned.arrivals,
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
