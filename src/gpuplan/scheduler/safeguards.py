"""What the cycle does about a job that will not start, and about a service that is overwhelmed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import DemandForecast, Forecasts
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, Instant
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Backoff, SchedulerState, Warming


def backed_off(
    state: SchedulerState,
    reasons: Mapping[str, str],
    now: Instant,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> SchedulerState:
    """Each failure doubles a job's pause."""
    backoffs = dict(state.backoffs)
    for job_id, reason in reasons.items():
        failures = backoffs[job_id].failures + 1 if job_id in backoffs else 1
        pause = min(parameters.first_backoff * 2 ** min(failures - 1, 20), parameters.longest_backoff)
        backoffs[job_id] = Backoff(now + pause, failures, reason)
    return replace(state, backoffs=backoffs)


def apply_safeguards(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> tuple[Settings, Snapshot, Forecasts, SchedulerState]:
    """The cycle's inputs, with jobs that are backed off not yet ready, and surging services at their peak."""
    if snapshot.metrics_stale:
        settings, forecasts = _without_new_loans(settings, snapshot, forecasts)
    surges = dict.fromkeys(snapshot.saturated, _first_forecast_to_see(settings, snapshot.time))
    surges |= {name: end for name, end in state.surges.items() if end > snapshot.time}
    responses = {name: r for name, r in state.responses.items() if name in surges}
    for s in settings.services:
        if s.name in snapshot.saturated:
            last, held = responses.get(s.name), sum(snapshot.holdings.get(s.name, {}).values())
            if not last or last.until <= snapshot.time:
                more = math.ceil(parameters.surge_step * s.max_gpus)
                until = snapshot.time + parameters.surge_patience + s.warmup_minutes * 60
                responses[s.name] = Warming(min(max(held, last.gpus if last else 0) + more, s.max_gpus), until)
    state = replace(state, responses=responses)
    peaks = {
        name: _at_least(forecasts.demand[name], responses[name].gpus, surges[name]) for name in responses
    }
    forecasts = replace(forecasts, demand={**forecasts.demand, **peaks})
    if not state.backoffs:
        return settings, snapshot, forecasts, replace(state, surges=surges)
    present = {job.id for job in snapshot.waiting} | {attempt.job.id for attempt in snapshot.running}
    # An absent job's is kept for a while, since its manager may only be out of reach.
    backoffs = {j: b for j, b in state.backoffs.items() if j in present or b.until + HOUR > snapshot.time}

    def delayed(job: JobSpec) -> JobSpec:
        backoff = backoffs.get(job.id)
        return replace(job, earliest=max(job.ready, backoff.until)) if backoff else job

    return (
        settings,
        replace(snapshot, waiting=[delayed(job) for job in snapshot.waiting]),
        forecasts,
        replace(state, backoffs=backoffs, surges=surges),
    )


def _first_forecast_to_see(settings: Settings, time: Instant) -> Instant:
    """Demand is known a step late, and is forecast at the start of each step."""
    step_start = settings.step_start(time)
    return step_start + (1 if time == step_start else 2) * settings.step_seconds


def _without_new_loans(
    settings: Settings, snapshot: Snapshot, forecasts: Forecasts
) -> tuple[Settings, Forecasts]:
    """A service whose demand cannot be seen keeps what it has, and takes what is idle."""
    demand, services = dict(forecasts.demand), []
    for service in settings.services:
        if is_stale := service.name in snapshot.metrics_stale:
            usual, held = demand[service.name], sum(snapshot.holdings[service.name].values())
            demand[service.name] = replace(usual, quantiles=np.maximum(usual.quantiles, held))
        services.append(service.model_copy(update={"max_lent": 0}) if is_stale else service)
    return settings.model_copy(update={"services": tuple(services)}), replace(forecasts, demand=demand)


def at_peak(service: ServiceSettings, forecasts: Forecasts, warning: str | None = None) -> DemandForecast:
    return _flat(forecasts.demand[service.name], service.max_gpus, warning)


@lru_cache(maxsize=64)  # Targets are cached by the identity of their forecast.
def _flat(usual: DemandForecast, gpus: int, warning: str | None) -> DemandForecast:
    peak = np.full(len(usual.quantiles), float(gpus))
    return DemandForecast.certain(usual.start, usual.step_seconds, peak, warning)


@lru_cache(maxsize=64)
def _at_least(usual: DemandForecast, gpus: int, until: Instant) -> DemandForecast:
    steps = math.ceil((until - usual.start) / usual.step_seconds)
    quantiles = usual.quantiles.copy()
    quantiles[:steps] = np.maximum(quantiles[:steps], gpus)
    return replace(usual, quantiles=quantiles, warning="It was saturated.")
