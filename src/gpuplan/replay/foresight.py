"""Where a replay's forecasts come from."""

from collections.abc import Sequence
from typing import Protocol

import pandas as pd

from gpuplan.domain.forecasts import DemandForecast, Forecasts
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.survival import SurvivalCurve
from gpuplan.domain.units import DAY, Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.forecasting import demand, run_time
from gpuplan.history.jobs import job_table, submissions, to_instants
from gpuplan.replay.case import Case

RETRAIN_EVERY = DAY


class Foresight(Protocol):
    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        """Called at each event, in time order, with the attempts that have ended since the last."""

    def started(self, attempt: Attempt) -> None: ...


class Blind:
    """For a policy that reads no forecast, when none is to be written either."""

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        return Forecasts({}, {})

    def started(self, attempt: Attempt) -> None:
        pass


class LearnedRunTimes:
    """The product's run-time forecaster, told only what has happened so far, and retrained daily."""

    def __init__(self, case: Case) -> None:
        self._case = case
        self._forecaster = run_time.RunTimeForecaster(None, case.history, case.start)
        self._curves: dict[str, SurvivalCurve] = {}
        self._refresh_at: dict[str, Instant] = {}
        self._finished = [case.history]
        self._newly_finished: list[Attempt] = []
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
        self._newly_finished += ended

    def _forecast_run_times(self, jobs: Sequence[Submission], now: Instant) -> None:
        """Each is forecast again when its age has doubled, as its siblings will have shown more by then."""
        for job, curve in zip(jobs, self._forecaster.forecast(jobs, now) if jobs else (), strict=True):
            self._curves[job.id] = curve
            self._refresh_at[job.id] = now + (now - job.submitted)

    def _retrain(self, snapshot: Snapshot) -> None:
        now = snapshot.time
        self._finished.append(job_table(self._newly_finished, [], now))
        self._newly_finished = []
        jobs = pd.concat(
            [*self._finished, job_table(snapshot.running, snapshot.waiting, now)], ignore_index=True
        )
        self._forecaster.model = run_time.train(jobs, now)
        self._retrain_at = now + RETRAIN_EVERY


class Learned(LearnedRunTimes):
    """The same, with the demand forecaster too."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._demand_model: demand.DemandModel | None = None
        self._demand: dict[str, DemandForecast] = {}

    def forecasts(self, snapshot: Snapshot, ended: Sequence[Attempt]) -> Forecasts:
        settings, samples, now = self._case.settings, self._case.demand, snapshot.time
        if now >= self._retrain_at:
            self._demand_model = demand.train(samples, settings.services, now, settings.step_seconds)
        if settings.step_start(now) != self._step_start:
            self._demand = {
                service.name: demand.forecast(
                    self._demand_model, samples, service, now, settings.step_seconds
                )
                for service in settings.services
            }
        return Forecasts(super().forecasts(snapshot, ended).run_times, self._demand)


def _ending_later(case: Case) -> list[tuple[Instant, Attempt]]:
    """The history's jobs that end during the replay, latest first."""
    ends = to_instants(case.history["submitted"]) + case.history["run_seconds"]
    late = case.history[ends > case.start]
    rows = zip(submissions(late), ends[ends > case.start], late["attempt"], late["outcome"], strict=True)
    ending = [
        (end, Attempt(job, job.submitted, {}, number, end, outcome)) for job, end, number, outcome in rows
    ]
    return sorted(ending, key=lambda pair: -pair[0])
