"""What one cycle decides from: a snapshot, its forecasts, and each team's past use of the cluster."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.forecast.priors.memory import smallest_size
from gpuplan.model.cluster import by_pool, fair_weights
from gpuplan.model.forecasts import ArrivalClass, Forecasts, SurvivalCurve, chances_at, mean_chances
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.problem import acceleration, doublings
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Floats, Instant, Ints
from gpuplan.scheduler.fair_share import teams_with_usage
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.risk import PoolRisk, exposure_of, period_edges
from gpuplan.scheduler.service_targets import ServiceTarget, effective_penalty, service_target
from gpuplan.scheduler.state import Progress, SchedulerState

LEAST_CHANCE = 1e-6
_NO_PROGRESS = Progress(0.0, 0.0, stops=0)

# These change once a step, and are read at each of its events.
_service_target = lru_cache(maxsize=512)(service_target)
_with_recallable = lru_cache(maxsize=512)(ServiceTarget.with_recallable)
_exposure_of = lru_cache(maxsize=256)(exposure_of)
_curve_after = lru_cache(maxsize=1024)(SurvivalCurve.after)


class SchedulingContext:
    """The inputs of one cycle, and what follows from them: services' targets, run times and risk."""

    def __init__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters,
    ) -> None:
        self.settings, self.snapshot, self.state, self.parameters = settings, snapshot, state, parameters
        self._whole_jobs = forecasts
        self.step_start = settings.step_start(snapshot.time)
        self.pools = by_pool(snapshot.nodes)
        self.teams = teams_with_usage(settings, state.usage)
        self.weights = fair_weights(self.teams)
        self._still_running: dict[str, tuple[list[Attempt], Floats]] = {}
        self._risks: dict[str, PoolRisk] = {}

    def of(self, snapshot: Snapshot, state: SchedulerState | None = None) -> "SchedulingContext":
        return SchedulingContext(
            self.settings, snapshot, self._whole_jobs, state or self.state, self.parameters
        )

    def after_stopping(self, attempts: Sequence[Attempt]) -> "SchedulingContext":
        """These running jobs alone, as they would wait if they were stopped now."""
        snapshot = replace(self.snapshot, waiting=[attempt.job for attempt in attempts], running=())
        return self.of(snapshot, replace(self.state, progress=self.progress_after(attempts)))

    def progress_after(self, stopped: Iterable[Attempt]) -> dict[str, Progress]:
        """The work that jobs have kept, if these are stopped now too."""
        now, progress = self.snapshot.time, dict(self._progress)
        for attempt in stopped:
            job, ran = attempt.job, now - attempt.started
            pace = self.pace(job, attempt.gpus, self.pool_of(attempt))
            earlier, kept = progress.get(job.id, _NO_PROGRESS), ran - self.settings.seconds_lost(job, ran)
            progress[job.id] = Progress(
                earlier.seconds + kept * pace, now, earlier.stops + 1, earlier.seconds
            )
        return progress

    def stops_so_far(self, job: JobSpec) -> int:
        return self._progress.get(job.id, _NO_PROGRESS).stops

    @cached_property
    def forecasts(self) -> Forecasts:
        """A job that was stopped has the curve of what is left of it."""
        whole = self._whole_jobs.run_times
        left = {job_id: _curve_after(whole[job_id], done.seconds) for job_id, done in self._progress.items()}
        return replace(self._whole_jobs, run_times={**whole, **left}) if left else self._whole_jobs

    @cached_property
    def targets(self) -> list[ServiceTarget]:
        """For each service, the most important first."""
        demand, records = self._whole_jobs.demand, self.state.records
        recallable, targets = Counter[str](), []
        if self.settings.services and self.settings.planning.preempt_for_jobs:
            for attempt in filter(lambda attempt: self.settings.may_stop(attempt.job), self.snapshot.running):
                recallable[self.pool_of(attempt)] += attempt.gpus
        for s in sorted(self.settings.services, key=lambda service: -service.priority):
            penalty = effective_penalty(s, records, self.parameters)
            target = _service_target(s, demand[s.name], self.step_start, penalty, self.parameters)
            if gpus := min(recallable[s.pool], int(target.floor[0] - target.recall_floor[0])):
                target, recallable[s.pool] = _with_recallable(target, gpus), recallable[s.pool] - gpus
            targets.append(target)
        return targets

    @cached_property
    def running_ids(self) -> set[str]:
        return {attempt.job.id for attempt in self.snapshot.running}

    def waiting_job(self, job_id: str) -> JobSpec | None:
        return next((job for job in self.snapshot.waiting if job.id == job_id), None)

    def seconds_waited(self, jobs: Sequence[JobSpec]) -> Floats:
        """Since each was ready, less the work that it has done."""
        ready = np.fromiter(map(attrgetter("submitted"), jobs), np.float64)
        if self._progress or any(map(attrgetter("earliest"), jobs)):
            done = {job_id: progress.seconds for job_id, progress in self._progress.items()}
            ready = np.array([job.ready + done.get(job.id, 0.0) for job in jobs])
        return np.maximum(self.snapshot.time - ready, 0)

    def seconds_queued(self, jobs: Sequence[JobSpec]) -> Floats:
        """Since each was ready, or was last stopped."""
        since = [max(job.ready, self._progress.get(job.id, _NO_PROGRESS).stopped) for job in jobs]
        return np.maximum(self.snapshot.time - np.fromiter(since, np.float64), 0)

    @cached_property
    def deadlines(self) -> dict[str, Instant]:
        """By waiting job: its own, or the time at which a job that depends on it must start."""
        deadlines = {job.id: job.deadline for job in self.snapshot.waiting if job.deadline is not None}
        for job in reversed(self.snapshot.waiting) if deadlines else ():
            for earlier in job.after if job.id in deadlines else ():
                start = deadlines[job.id] - self.likely_seconds(job)
                deadlines[earlier] = min(start, deadlines.get(earlier, start))
        return deadlines

    @cached_property
    def period_steps(self) -> Ints:
        return period_edges(self.settings.step_seconds, self.parameters.period_ends_hours)

    @cached_property
    def period_seconds(self) -> Floats:
        """From now until each period begins, and then until the last one ends."""
        starts = self.step_start + self.period_steps * self.settings.step_seconds
        return np.asarray(np.maximum(starts - self.snapshot.time, 0))

    @cached_property
    def typical_priority(self) -> float:
        """Penalties are scaled by it, so that a service is as safe whatever scale the priorities use."""
        jobs = [*self.snapshot.waiting, *(attempt.job for attempt in self.snapshot.running)]
        return float(sum(map(attrgetter("priority"), jobs))) / len(jobs) if jobs else 1.0

    def targets_in(self, pool: str) -> tuple[ServiceTarget, ...]:
        return tuple(target for target in self.targets if target.service.pool == pool)

    def is_saturated(self, pool: str) -> bool:
        return any(target.service.name in self.snapshot.saturated for target in self.targets_in(pool))

    def arrivals_in(self, pool: str) -> tuple[ArrivalClass, ...]:
        return _arrivals_in(pool, self._whole_jobs.arrivals, self._capacities)

    def pool_of(self, attempt: Attempt) -> str:
        return self._pool_of[next(iter(attempt.nodes))]

    def running_in(self, pool: str) -> list[Attempt]:
        """Of a job that its manager has spread over several pools, only the part in this one."""
        nodes = {node.name for node in self.pools[pool]}
        return [
            a
            if nodes.issuperset(a.nodes)
            else replace(a, nodes={n: g for n, g in a.nodes.items() if n in nodes})
            for a in self.snapshot.running
            if not nodes.isdisjoint(a.nodes)
        ]

    def sizes(self, job: JobSpec, pool: str) -> list[int]:
        return doublings(self.fewest_gpus(job, pool), job.max_gpus)

    def fewest_gpus(self, job: JobSpec, pool: str) -> int:
        """The smallest of the job's sizes whose memory it fits in."""
        if not job.max_gpus:
            return job.gpus
        hardware = self.settings.pool(pool)
        return smallest_size(job, hardware.gpu_type, hardware.gpu_memory_gb, self.settings.gpu_types)

    def risk_in(self, pool: str) -> PoolRisk:
        """The load of the pool's running jobs and its price, for the caller to add to."""
        if pool not in self._risks:
            capacity, step = sum(node.gpus for node in self.pools[pool]), self.settings.step_seconds
            exposure = _exposure_of(
                self.targets_in(pool), self.arrivals_in(pool), capacity, step, self.parameters
            )
            risk = self._risks[pool] = PoolRisk(capacity, exposure, self.typical_priority, self.parameters)
            risk.add([attempt.gpus for attempt in self.still_running(pool)[0]], self.firm_running(pool))
            risk.mean = risk.mean + self.closed_gpus(pool)
        return copy(self._risks[pool])

    def still_running(self, pool: str) -> tuple[list[Attempt], Floats]:
        """The pool's running jobs, and `[job, period]`: the chance that each runs in the period's middle."""
        if pool not in self._still_running:
            running = self.running_in(pool)
            ages = self.snapshot.time - np.array([attempt.started for attempt in running])
            pace = np.array([self.pace(attempt.job, attempt.gpus, pool) for attempt in running])
            seconds = (ages[:, None] + np.append(0, _middles(self.period_seconds))) * pace[:, None]
            alive = chances_at([self.forecasts.run_times[a.job.id] for a in running], seconds)
            now, later = alive[:, :1], alive[:, 1:]
            # A job that has outlived its whole curve is taken to run on.
            alive = np.divide(later, now, out=np.ones_like(later), where=now > LEAST_CHANCE)
            self._still_running[pool] = running, alive
        return self._still_running[pool]

    def firm_running(self, pool: str) -> Floats:
        """Like `still_running`, but only for as long as each job cannot be stopped."""
        running, alive = self.still_running(pool)
        ages = self.snapshot.time - np.array([attempt.started for attempt in running])
        since_start = ages[:, None] + self.period_seconds
        return self._until_stopped([attempt.job for attempt in running], alive, since_start)

    def firm_if_started(
        self, jobs: Sequence[JobSpec], gpus: Sequence[int], pool: str, delay: float = 0.0
    ) -> Floats:
        """`[job, period]`: the chance that it runs then and cannot be stopped, if it starts after `delay`."""
        since_start = np.maximum(self.period_seconds - delay, 0)
        pace = np.array([self.pace(job, size, pool) for job, size in zip(jobs, gpus, strict=True)])
        chances = np.array([self.forecasts.run_times[job.id].chances for job in jobs])
        return self._until_stopped(jobs, mean_chances(chances, since_start * pace[:, None]), since_start)

    def is_within_loan(self, since_start: Floats) -> NDArray[np.bool_]:
        """Whether a job is still too young to be stopped, in each period between these times."""
        return _middles(since_start) <= self.parameters.shortest_loan

    def opening(self, pool: str, gpus: int, share: int) -> int:
        """The first period in which enough nodes should be empty, for a job that needs them whole."""
        largest = max(node.gpus for node in self.pools[pool])
        return int(np.searchsorted(self._empty_gpus[pool], gpus - largest / 2)) if share >= largest else 0

    def closed_gpus(self, pool: str) -> Floats:
        """In each period, the GPUs that neither jobs nor services will have."""
        times = self.snapshot.time + _middles(self.period_seconds)
        nodes, closed = self.pools[pool], dict[str, Floats]()
        for window in self.snapshot.maintenance:
            closing = [node for node in nodes if node.name in window.nodes]
            # If the whole pool closes, no loan is to blame.
            for node in closing if len(closing) < len(nodes) else ():
                gpus = node.gpus * ((window.start <= times) & (times < window.end))
                closed[node.name] = np.maximum(closed.get(node.name, 0.0), gpus)
        # A job that overruns into a window is already counted as load.
        for attempt, alive in zip(*self.still_running(pool), strict=True) if closed else ():
            for name in closed.keys() & attempt.nodes:
                closed[name] = np.maximum(closed[name] - attempt.nodes[name] * alive, 0)
        drained = [node.name for node in nodes if node.state != "up"]
        free = self.snapshot.free_gpus() if drained else {}
        closed |= {name: np.maximum(closed.get(name, np.zeros(len(times))), free[name]) for name in drained}
        return sum(closed.values(), np.zeros(len(times)))

    def run_seconds(self, job: JobSpec, level: float) -> float:
        """That quantile of its forecast run time."""
        return self.forecasts.run_times[job.id].quantile(level)

    def likely_seconds(self, job: JobSpec) -> float:
        """The run time that the hard rules take for it."""
        return self.run_seconds(job, self.parameters.planning_quantile)

    def safe_seconds(self, job: JobSpec, pace: float = 1.0) -> float:
        """A run time that it is unlikely to exceed."""
        return min(self.run_seconds(job, self.parameters.safe_quantile) / pace, job.limit_seconds or np.inf)

    def pace(self, job: JobSpec, gpus: int, pool: str) -> float:
        return self._speeds[pool] * (1.0 if gpus == job.gpus else acceleration(job.gpus, gpus))

    def seconds_left(self, attempt: Attempt, level: float) -> float:
        """How much longer it runs, at that quantile of what its age leaves possible."""
        pace = self.pace(attempt.job, attempt.gpus, self.pool_of(attempt))
        age = (self.snapshot.time - attempt.started) * pace
        left = self.forecasts.run_times[attempt.job.id].quantile(level, age) - age
        # With nothing left of its curve, expect as long again.
        return (left if left > 0 else age + 1) / pace

    @cached_property
    def _speeds(self) -> dict[str, float]:
        return {pool: self.settings.pool(pool).speed for pool in self.pools}

    @cached_property
    def _pool_of(self) -> dict[str, str]:
        return {node.name: node.pool for node in self.snapshot.nodes}

    @cached_property
    def _capacities(self) -> tuple[tuple[str, int], ...]:
        return tuple((pool, sum(node.gpus for node in nodes)) for pool, nodes in self.pools.items())

    @cached_property
    def _empty_gpus(self) -> dict[str, Floats]:
        """By pool and period: the GPUs expected on nodes that all of today's jobs have left."""
        gpus = {}
        for pool, nodes in self.pools.items():
            empty = {node.name: np.full(len(self.period_steps) - 1, float(node.gpus)) for node in nodes}
            for attempt, alive in zip(*self.still_running(pool), strict=True):
                for node in empty.keys() & attempt.nodes:
                    empty[node] *= 1 - alive
            gpus[pool] = np.sum(list(empty.values()), axis=0)
        return gpus

    @cached_property
    def _progress(self) -> dict[str, Progress]:
        """If a job has run since before its last stop, that stop did not take effect."""
        if not (kept := self.state.progress):
            return {}
        since = dict.fromkeys((*(job.id for job in self.snapshot.waiting), *self.snapshot.withheld), math.inf)
        since |= {attempt.job.id: attempt.started for attempt in self.snapshot.running}
        progress = {}
        for job_id, done in kept.items():
            if since.get(job_id, 0) >= done.stopped:
                progress[job_id] = done
            elif job_id in since and done.stops > 1:
                progress[job_id] = Progress(done.seconds_before, since[job_id], done.stops - 1)
        return progress

    def _until_stopped(self, jobs: Sequence[JobSpec], alive: Floats, since_start: Floats) -> Floats:
        may_stop = np.array(list(map(self.settings.may_stop, jobs)), bool)
        return np.asarray(alive * (~may_stop[:, None] | self.is_within_loan(since_start)))


def _middles(edges: Floats) -> Floats:
    return (edges[..., :-1] + edges[..., 1:]) / 2


@lru_cache(maxsize=64)
def _arrivals_in(
    pool: str, arrivals: tuple[ArrivalClass, ...], capacities: tuple[tuple[str, int], ...]
) -> tuple[ArrivalClass, ...]:
    """Jobs that may use several pools are shared among them by their sizes."""

    def share(each: ArrivalClass) -> float:
        usable = {name: gpus for name, gpus in capacities if not each.pools or name in each.pools}
        return usable.get(pool, 0) / (sum(usable.values()) or 1)

    return tuple(replace(each, per_hour=each.per_hour * share(each)) for each in arrivals if share(each))
