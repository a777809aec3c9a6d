"""The forecasts, read against one snapshot: what services need, and what lending would risk."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from gpuplan.config.settings import Settings
from gpuplan.control.headroom import Need, need_of
from gpuplan.control.memory import Memory
from gpuplan.control.penalty import effective_penalty
from gpuplan.control.risk import PoolRisk, exposure_of, period_edges
from gpuplan.domain.cluster import by_pool
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.problem import acceleration
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.survival import chances_at
from gpuplan.domain.units import Floats
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.forecasting.priors import smallest_size

# The hard rules take this quantile as a job's run time. The whole curve prices the risk.
PLANNING_QUANTILE = 0.5
LEAST_CHANCE = 1e-6

# Both change once a step, and are read at each of its events.
_need_of = lru_cache(maxsize=64)(need_of)
_exposure_of = lru_cache(maxsize=16)(exposure_of)


class Outlook:
    def __init__(self, settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> None:
        self.settings, self.snapshot, self.forecasts = settings, snapshot, forecasts
        self.step_start = settings.step_start(snapshot.time)
        self.pools = by_pool(snapshot.nodes)
        self.needs = [
            _need_of(s, forecasts.demand[s.name], self.step_start, effective_penalty(s, memory.records))
            for s in sorted(settings.services, key=lambda service: -service.priority)
        ]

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
            risk.add([attempt.gpus for attempt in running], self._still_alive(running))
        return risk

    def alive_if_started(self, jobs: Sequence[Submission], gpus: Sequence[int], delay: float = 0.0) -> Floats:
        """`[job, period]`: the chance that it runs then, if it starts on that many GPUs after `delay`."""
        since_start = self.period_seconds[None, :] - delay
        return self._alive(jobs, gpus, since_start) * (since_start >= 0)

    def seconds_left(self, attempt: Attempt, level: float = PLANNING_QUANTILE) -> float:
        pace = acceleration(attempt.job.gpus, attempt.gpus)
        age = (self.snapshot.time - attempt.started) * pace
        left = self.forecasts.run_times[attempt.job.id].quantile(level, age) - age
        # With nothing left of its curve, expect as long again.
        return (left if left > 0 else age + 1) / pace

    def _still_alive(self, running: Sequence[Attempt]) -> Floats:
        ages = np.array([self.snapshot.time - attempt.started for attempt in running])
        seconds = ages[:, None] + np.append(0, self.period_seconds)
        alive = self._alive([a.job for a in running], [a.gpus for a in running], seconds)
        now, later = alive[:, :1], alive[:, 1:]
        # A job that has outlived its whole curve is taken to run on.
        return np.divide(later, now, out=np.ones_like(later), where=now > LEAST_CHANCE)

    def _alive(self, jobs: Sequence[Submission], gpus: Sequence[int], seconds: Floats) -> Floats:
        pace = [acceleration(job.gpus, size) for job, size in zip(jobs, gpus, strict=True)]
        curves = [self.forecasts.run_times[job.id] for job in jobs]
        return chances_at(curves, seconds * np.array(pace)[:, None])
