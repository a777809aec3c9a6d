"""The forecasts, read against one snapshot: what services need, and what lending would risk."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.control.fair_share import teams_of
from gpuplan.control.headroom import Need, need_of
from gpuplan.control.memory import Memory
from gpuplan.control.penalty import effective_penalty
from gpuplan.control.risk import PoolRisk, exposure_of, period_edges
from gpuplan.domain.cluster import by_pool
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.problem import acceleration
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.survival import chances_at
from gpuplan.domain.teams import fair_weights
from gpuplan.domain.units import HOUR, Floats, Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.forecasting.priors import smallest_size

# The hard rules take this quantile as a job's run time. The whole curve prices the risk.
PLANNING_QUANTILE = 0.5
LEAST_CHANCE = 1e-6
# A deadline or a maintenance window is planned for with this quantile.
SAFE_QUANTILE = 0.9
# A job that may be stopped is a risk for only this long: time enough to outweigh the work that a stop loses.
SHORTEST_LOAN = 2 * HOUR

# Both change once a step, and are read at each of its events.
_need_of = lru_cache(maxsize=64)(need_of)
_exposure_of = lru_cache(maxsize=16)(exposure_of)


class Outlook:
    def __init__(self, settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> None:
        self.settings, self.snapshot, self.forecasts = settings, snapshot, forecasts
        self._memory = memory
        self.step_start = settings.step_start(snapshot.time)
        self.pools = by_pool(snapshot.nodes)
        self.teams = teams_of(settings, memory.usage)
        self.weights = fair_weights(self.teams)
        self.bookings = memory.bookings
        self.needs = [
            _need_of(s, forecasts.demand[s.name], self.step_start, effective_penalty(s, memory.records))
            for s in sorted(settings.services, key=lambda service: -service.priority)
        ]

    def of(self, snapshot: Snapshot) -> "Outlook":
        return Outlook(self.settings, snapshot, self.forecasts, self._memory)

    @cached_property
    def deadlines(self) -> dict[str, Instant]:
        """By waiting job: its own, or the time at which a job that depends on it must start."""
        deadlines = {job.id: job.deadline for job in self.snapshot.waiting if job.deadline is not None}
        for job in reversed(self.snapshot.waiting) if deadlines else ():
            for earlier in job.after if job.id in deadlines else ():
                start = deadlines[job.id] - self.forecasts.run_times[job.id].quantile(PLANNING_QUANTILE)
                deadlines[earlier] = min(start, deadlines.get(earlier, start))
        return deadlines

    @cached_property
    def period_seconds(self) -> Floats:
        """From now to the middle of each period of risk."""
        step = self.settings.step_seconds
        edges = np.maximum(self.step_start + period_edges(step) * step - self.snapshot.time, 0)
        return np.asarray((edges[:-1] + edges[1:]) / 2)

    @cached_property
    def typical_priority(self) -> float:
        """Penalties are scaled by it, so that a service is as safe whatever scale the priorities use."""
        jobs = [*self.snapshot.waiting, *(attempt.job for attempt in self.snapshot.running)]
        return sum(job.priority for job in jobs) / len(jobs) if jobs else 1.0

    def needs_in(self, pool: str) -> tuple[Need, ...]:
        return tuple(need for need in self.needs if need.service.pool == pool)

    def running_in(self, pool: str) -> list[Attempt]:
        nodes = {node.name for node in self.pools[pool]}
        return [attempt for attempt in self.snapshot.running if not nodes.isdisjoint(attempt.nodes)]

    def fewest_gpus(self, job: Submission, pool: str) -> int:
        """The smallest of the job's sizes whose memory it fits in."""
        if not job.max_gpus:
            return job.gpus
        hardware = self.settings.pool(pool)
        return smallest_size(job, hardware.gpu_type, hardware.gpu_memory_gb)

    def risk_in(self, pool: str) -> PoolRisk:
        """The risk that the running jobs already pose to the pool's services."""
        needs, capacity = self.needs_in(pool), sum(node.gpus for node in self.pools[pool])
        risk = PoolRisk(capacity, _exposure_of(needs, self.settings.step_seconds), self.typical_priority)
        if needs:
            running = self.running_in(pool)
            alive = self._until_stopped([a.job for a in running], self._still_alive(running, pool))
            risk.add([attempt.gpus for attempt in running], alive)
            for gpus, closed in self._closures(pool):
                risk.add([gpus], closed[None, :].astype(float))
        return risk

    def alive_if_started(
        self, jobs: Sequence[Submission], gpus: Sequence[int], pool: str, delay: float = 0.0
    ) -> Floats:
        """`[job, period]`: the chance that it runs then, if it starts on that many GPUs after `delay`."""
        since_start = self.period_seconds[None, :] - delay
        return self._until_stopped(jobs, self._alive(jobs, gpus, pool, since_start) * (since_start >= 0))

    def safe_seconds(self, job: Submission, pace: float = 1.0) -> float:
        """A run time that it is unlikely to exceed."""
        return min(
            self.forecasts.run_times[job.id].quantile(SAFE_QUANTILE) / pace, job.limit_seconds or np.inf
        )

    def pace(self, job: Submission, gpus: int, pool: str) -> float:
        return acceleration(job.gpus, gpus) * self._speeds[pool]

    def seconds_left(self, attempt: Attempt, level: float = PLANNING_QUANTILE) -> float:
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

    def _until_stopped(self, jobs: Sequence[Submission], alive: Floats) -> Floats:
        if stoppable := [row for row, job in enumerate(jobs) if self.settings.may_stop(job)]:
            alive[stoppable] *= self.period_seconds <= SHORTEST_LOAN
        return alive

    def _still_alive(self, running: Sequence[Attempt], pool: str) -> Floats:
        ages = np.array([self.snapshot.time - attempt.started for attempt in running])
        seconds = ages[:, None] + np.append(0, self.period_seconds)
        alive = self._alive([a.job for a in running], [a.gpus for a in running], pool, seconds)
        now, later = alive[:, :1], alive[:, 1:]
        # A job that has outlived its whole curve is taken to run on.
        return np.divide(later, now, out=np.ones_like(later), where=now > LEAST_CHANCE)

    def _alive(self, jobs: Sequence[Submission], gpus: Sequence[int], pool: str, seconds: Floats) -> Floats:
        pace = [self.pace(job, size, pool) for job, size in zip(jobs, gpus, strict=True)]
        curves = [self.forecasts.run_times[job.id] for job in jobs]
        return chances_at(curves, seconds * np.array(pace)[:, None])
