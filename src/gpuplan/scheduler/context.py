"""What one cycle decides from: a snapshot, its forecasts, and each team's past use of the cluster."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.forecast.priors.memory import smallest_size
from gpuplan.model.cluster import Team, by_pool, fair_weights
from gpuplan.model.forecasts import Forecasts, chances_at
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.problem import acceleration
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, HOUR, Floats, Instant
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.risk import PoolRisk, exposure_of, period_edges
from gpuplan.scheduler.service_targets import ServiceTarget, effective_penalty, service_target
from gpuplan.scheduler.state import SchedulerState, TeamUsage

LEAST_CHANCE = 1e-6

# Both change once a step, and are read at each of its events.
_service_target = lru_cache(maxsize=64)(service_target)
_exposure_of = lru_cache(maxsize=16)(exposure_of)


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
        self.settings, self.snapshot, self.forecasts = settings, snapshot, forecasts
        self.parameters, self._state = parameters, state
        self.step_start = settings.step_start(snapshot.time)
        self.pools = by_pool(snapshot.nodes)
        self.teams = _teams_of(settings, state.usage)
        self.weights = fair_weights(self.teams)
        self.bookings = state.bookings
        self.targets = [
            _service_target(
                s, forecasts.demand[s.name], self.step_start, effective_penalty(s, state.records, parameters)
            )
            for s in sorted(settings.services, key=lambda service: -service.priority)
        ]

    def of(self, snapshot: Snapshot) -> "SchedulingContext":
        return SchedulingContext(self.settings, snapshot, self.forecasts, self._state, self.parameters)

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
    def period_seconds(self) -> Floats:
        """From now to the middle of each period of risk."""
        step = self.settings.step_seconds
        starts = self.step_start + period_edges(step, self.parameters) * step
        edges = np.maximum(starts - self.snapshot.time, 0)
        return np.asarray((edges[:-1] + edges[1:]) / 2)

    @cached_property
    def typical_priority(self) -> float:
        """Penalties are scaled by it, so that a service is as safe whatever scale the priorities use."""
        jobs = [*self.snapshot.waiting, *(attempt.job for attempt in self.snapshot.running)]
        return sum(job.priority for job in jobs) / len(jobs) if jobs else 1.0

    def targets_in(self, pool: str) -> tuple[ServiceTarget, ...]:
        return tuple(target for target in self.targets if target.service.pool == pool)

    def running_in(self, pool: str) -> list[Attempt]:
        nodes = {node.name for node in self.pools[pool]}
        return [attempt for attempt in self.snapshot.running if not nodes.isdisjoint(attempt.nodes)]

    def fewest_gpus(self, job: JobSpec, pool: str) -> int:
        """The smallest of the job's sizes whose memory it fits in."""
        if not job.max_gpus:
            return job.gpus
        hardware = self.settings.pool(pool)
        return smallest_size(job, hardware.gpu_type, hardware.gpu_memory_gb)

    def risk_in(self, pool: str) -> PoolRisk:
        """The risk that the running jobs already pose to the pool's services."""
        targets, capacity = self.targets_in(pool), sum(node.gpus for node in self.pools[pool])
        exposure = _exposure_of(targets, self.settings.step_seconds, self.parameters)
        risk = PoolRisk(capacity, exposure, self.typical_priority, self.parameters)
        if targets:
            running = self.running_in(pool)
            alive = self._until_stopped([a.job for a in running], self._still_alive(running, pool))
            risk.add([attempt.gpus for attempt in running], alive)
            for gpus, closed in self._closures(pool):
                risk.add([gpus], closed[None, :].astype(float))
        return risk

    def alive_if_started(
        self, jobs: Sequence[JobSpec], gpus: Sequence[int], pool: str, delay: float = 0.0
    ) -> Floats:
        """`[job, period]`: the chance that it runs then, if it starts on that many GPUs after `delay`."""
        since_start = self.period_seconds[None, :] - delay
        return self._until_stopped(jobs, self._alive(jobs, gpus, pool, since_start) * (since_start >= 0))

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
        return acceleration(job.gpus, gpus) * self._speeds[pool]

    def seconds_left(self, attempt: Attempt, level: float) -> float:
        """How much longer it runs, at that quantile of what its age leaves possible."""
        pace = self.pace(attempt.job, attempt.gpus, self._pool_of[next(iter(attempt.nodes))])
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

    def _closures(self, pool: str) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """GPUs that the services will not have, and in which periods."""
        times = self.snapshot.time + self.period_seconds
        if drained := [node.name for node in self.pools[pool] if node.state != "up"]:
            free = self.snapshot.free_gpus()
            yield sum(free[node] for node in drained), times > 0
        for window in self.snapshot.maintenance:
            named = set(window.nodes)
            gpus = sum(node.gpus for node in self.pools[pool] if node.name in named)
            # If the whole pool closes, no loan is to blame.
            if 0 < gpus < sum(node.gpus for node in self.pools[pool]):
                yield gpus, (window.start <= times) & (times < window.end)

    def _until_stopped(self, jobs: Sequence[JobSpec], alive: Floats) -> Floats:
        if stoppable := [row for row, job in enumerate(jobs) if self.settings.may_stop(job)]:
            alive[stoppable] *= self.period_seconds <= self.parameters.shortest_loan
        return alive

    def _still_alive(self, running: Sequence[Attempt], pool: str) -> Floats:
        ages = np.array([self.snapshot.time - attempt.started for attempt in running])
        seconds = ages[:, None] + np.append(0, self.period_seconds)
        alive = self._alive([a.job for a in running], [a.gpus for a in running], pool, seconds)
        now, later = alive[:, :1], alive[:, 1:]
        # A job that has outlived its whole curve is taken to run on.
        return np.divide(later, now, out=np.ones_like(later), where=now > LEAST_CHANCE)

    def _alive(self, jobs: Sequence[JobSpec], gpus: Sequence[int], pool: str, seconds: Floats) -> Floats:
        pace = [self.pace(job, size, pool) for job, size in zip(jobs, gpus, strict=True)]
        curves = [self.forecasts.run_times[job.id] for job in jobs]
        return chances_at(curves, seconds * np.array(pace)[:, None])


def record_usage(settings: Settings, usage: TeamUsage, snapshot: Snapshot) -> TeamUsage:
    """Add the time since the last cycle to each team's fading use, and note what it holds from now on."""
    half_life = settings.planning.usage_half_life_days * DAY
    kept = math.pow(0.5, max(snapshot.time - usage.time, 0) / half_life)
    decayed_hours = (1 - kept) * half_life / math.log(2) / HOUR
    held = Counter[str]()
    for attempt in snapshot.running:
        held[attempt.job.team] += attempt.gpus
    names = [team.name for team in settings.teams]
    used = {n: usage.gpu_hours.get(n, 0) * kept + usage.gpus.get(n, 0) * decayed_hours for n in names}
    return TeamUsage(snapshot.time, used, {name: held[name] for name in names})


def _teams_of(settings: Settings, usage: TeamUsage) -> tuple[Team, ...]:
    return tuple(
        Team(team.name, team.quota, team.borrow, team.share, usage.gpu_hours.get(team.name, 0.0))
        for team in settings.teams
    )
