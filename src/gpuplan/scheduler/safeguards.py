"""What the cycle does about a job that will not start, and about a service that is overwhelmed."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import DemandForecast, Forecasts
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant, iso
from gpuplan.model.wording import listed
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS, SchedulerParameters
from gpuplan.scheduler.state import Backoff, Boost, SchedulerState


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
        backoffs[job_id] = Backoff(now + _pause(failures, parameters), failures, reason)
    return replace(state, backoffs=backoffs)


def backed_off_by_cause(
    state: SchedulerState, snapshot: Snapshot, parameters: SchedulerParameters
) -> SchedulerState:
    """Extend the stuck jobs' pauses to the waiting jobs that the same cause would stop.

    Those jobs share a count of failures. One of them is tried first, as a probe. If it fails too, that pauses
    the rest again before their turn has come.
    """
    now, backoffs = snapshot.time, dict(state.backoffs)
    for stuck, waiting in _causes(snapshot):
        reason = backoffs[stuck[0]].reason
        earlier = (backoffs[job_id] for job_id in waiting if job_id in backoffs)
        # Jobs that were started together may fail in different cycles, which is still one failure.
        failures = max(
            [backoffs[job_id].failures for job_id in stuck] + [b.failures + (b.until <= now) for b in earlier]
        )
        pause = _pause(failures, parameters)
        until_probe = min(pause, parameters.probe_interval)
        until_rest = until_probe + min(pause, parameters.probe_trial)
        backoffs |= dict.fromkeys(stuck, Backoff(now + max(pause, until_rest), failures, reason))
        backoffs |= dict.fromkeys(waiting, Backoff(now + until_rest, failures, reason))
        # The probes take turns, or one job with a fault of its own would hold up the rest for ever.
        backoffs[waiting[(failures - 1) % len(waiting)]] = Backoff(now + until_probe, failures, reason)
    return replace(state, backoffs=backoffs)


def _causes(snapshot: Snapshot) -> list[tuple[list[str], list[str]]]:
    """The stuck jobs and the waiting jobs of each cause. Stuck jobs that name the same job share a cause."""
    causes: list[set[str]] = []
    for job_id in snapshot.stuck:
        if jobs := set(snapshot.same_cause.get(job_id, ())):
            jobs = jobs.union([job_id], *(cause for cause in causes if not cause.isdisjoint(jobs)))
            causes = [*(cause for cause in causes if cause.isdisjoint(jobs)), jobs]
    return [
        ([job_id for job_id in snapshot.stuck if job_id in cause], waiting)
        for cause in causes
        if (waiting := [job.id for job in snapshot.waiting if job.id in cause])
    ]


def pause_after(failures: int, first: float, longest: float) -> float:
    """A pause that doubles with each failure."""
    return float(min(first * 2 ** min(failures - 1, 20), longest))


def _pause(failures: int, parameters: SchedulerParameters) -> float:
    return pause_after(failures, parameters.first_backoff, parameters.longest_backoff)


def backoff_warnings(snapshot: Snapshot, state: SchedulerState) -> Iterator[str]:
    """One warning for each reason for which jobs are paused."""
    unstarted = {job.id for job in snapshot.waiting}.union(snapshot.stuck)
    paused = defaultdict[str, dict[str, Instant]](dict)
    for job_id, backoff in state.backoffs.items():
        if backoff.until > snapshot.time and job_id in unstarted:
            paused[backoff.reason][job_id] = backoff.until
    for reason, jobs in paused.items():
        who, at = listed(jobs), iso(round(min(jobs.values())))
        if len(jobs) == 1:
            yield f"Job {who} did not start, and is tried again at {at}. {reason}"
        else:
            yield f"Jobs {who} are paused after a failed start, and the next try is at {at}. {reason}"


def apply_safeguards(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    state: SchedulerState,
    parameters: SchedulerParameters = DEFAULT_PARAMETERS,
) -> tuple[Settings, Snapshot, Forecasts, SchedulerState]:
    """The cycle's inputs, with jobs that are backed off not yet ready, and saturated services boosted."""
    surges = dict.fromkeys(snapshot.saturated, _first_forecast_to_see(settings, snapshot.time))
    surges |= {name: end for name, end in state.surges.items() if end > snapshot.time}
    boosts = {name: boost for name, boost in state.boosts.items() if name in surges}
    demand = dict(forecasts.demand)
    for service in settings.services:
        name, held = service.name, sum(snapshot.holdings.get(service.name, {}).values())
        if name in snapshot.metrics_stale:
            demand[name] = replace(demand[name], quantiles=np.maximum(demand[name].quantiles, held))
        if name in snapshot.saturated:
            boosts[name] = _boosted(service, held, boosts.get(name), snapshot.time, parameters)
        if name in boosts:
            warning = f"{name} was saturated, so it takes GPUs back for now."
            demand[name] = _at_least(demand[name], boosts[name].gpus, surges[name], warning)
    if boosts or snapshot.metrics_stale:
        forecasts = replace(forecasts, demand=demand)
        settings = _without_firm_loans(settings, {*snapshot.saturated, *snapshot.metrics_stale})
    state = replace(state, surges=surges, boosts=boosts)
    if not state.backoffs:
        return settings, snapshot, forecasts, state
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
        replace(state, backoffs=backoffs),
    )


def _first_forecast_to_see(settings: Settings, time: Instant) -> Instant:
    """Demand is known a step late, and is forecast at the start of each step."""
    step_start = settings.step_start(time)
    return step_start + (1 if time == step_start else 2) * settings.step_seconds


def _boosted(
    service: ServiceSettings, held: int, last: Boost | None, now: Instant, parameters: SchedulerParameters
) -> Boost:
    """Demand is only known to exceed its GPUs, so it grows in doubling steps, each given time to serve."""
    if last and last.until > now:
        return last
    step = last.next_step if last else math.ceil(parameters.boost_share * service.max_gpus)
    gpus = min(max(held, last.gpus if last else 0) + step, service.max_gpus)
    until = now + parameters.boost_trial + service.warmup_minutes * MINUTE
    return Boost(gpus, until, min(2 * step, service.max_gpus))


def _without_firm_loans(settings: Settings, names: Collection[str]) -> Settings:
    """A service whose demand cannot be seen takes what is idle, and makes no loan that it cannot recall."""
    if not names:
        return settings
    services = (s.model_copy(update={"max_lent": 0}) if s.name in names else s for s in settings.services)
    return settings.model_copy(update={"services": tuple(services)})


def at_peak(service: ServiceSettings, forecasts: Forecasts) -> DemandForecast:
    return _flat(forecasts.demand[service.name], service.max_gpus)


@lru_cache(maxsize=64)  # Targets are cached by the identity of their forecast.
def _flat(usual: DemandForecast, gpus: int) -> DemandForecast:
    return DemandForecast.certain(usual.start, usual.step_seconds, np.full(len(usual.quantiles), float(gpus)))


@lru_cache(maxsize=64)
def _at_least(usual: DemandForecast, gpus: int, until: Instant, warning: str) -> DemandForecast:
    steps = math.ceil((until - usual.start) / usual.step_seconds)
    quantiles = usual.quantiles.copy()
    quantiles[:steps] = np.maximum(quantiles[:steps], gpus)
    return replace(usual, quantiles=quantiles, warning=warning)
