"""The forecasts, read against one snapshot: what services need, and what lending would risk."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from gpuplan.config.settings import Settings
from gpuplan.control.headroom import Need, need_of
from gpuplan.control.memory import Memory
from gpuplan.control.penalty import effective_penalty
from gpuplan.control.risk import PoolRisk, period_edges, shortfall_costs
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.problem import acceleration
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.survival import chances_at
from gpuplan.domain.units import Floats
from gpuplan.domain.workloads import Attempt, Submission

# The hard rules take this quantile as a job's run time. The whole curve prices the risk.
PLANNING_QUANTILE = 0.5
LEAST_CHANCE = 1e-6

# Both change once a step, and are read at each of its events.
_need_of = lru_cache(maxsize=64)(need_of)
_shortfall_costs = lru_cache(maxsize=16)(shortfall_costs)


class Outlook:
    def __init__(self, settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> None:
        self.settings, self.snapshot, self.forecasts = settings, snapshot, forecasts
        self.step_start = settings.step_start(snapshot.time)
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

    def needs_in(self, pool: str) -> tuple[Need, ...]:
        return tuple(need for need in self.needs if need.service.pool == pool)

    def running_in(self, pool: str) -> list[Attempt]:
        nodes = {node.name for node in self.snapshot.nodes if node.pool == pool}
        return [attempt for attempt in self.snapshot.running if not nodes.isdisjoint(attempt.nodes)]

    def risk_in(self, pool: str) -> PoolRisk | None:
        """The risk that the running jobs already pose, or None if the pool has no service to hurt."""
        if not (needs := self.needs_in(pool)):
            return None
        capacity = sum(node.gpus for node in self.snapshot.nodes if node.pool == pool)
        nothing = np.zeros(len(self.period_seconds))
        risk = PoolRisk(capacity, _shortfall_costs(needs, self.settings.step_seconds), nothing, nothing)
        running = self.running_in(pool)
        gpus = np.array([attempt.gpus for attempt in running], dtype=float)
        ages = np.array([self.snapshot.time - attempt.started for attempt in running])
        alive = self._alive([a.job for a in running], gpus, ages[:, None] + np.append(0, self.period_seconds))
        # A job that has outlived its whole curve is taken to run on.
        risk.add(gpus, np.where(alive[:, :1] > LEAST_CHANCE, alive[:, 1:] / (alive[:, :1] + 1e-12), 1.0))
        return risk

    def alive_if_started(self, jobs: Sequence[Submission], gpus: Floats) -> Floats:
        return self._alive(jobs, gpus, self.period_seconds[None, :])

    def seconds_left(self, attempt: Attempt, level: float = PLANNING_QUANTILE) -> float:
        pace = acceleration(attempt.job.gpus, attempt.gpus)
        age = (self.snapshot.time - attempt.started) * pace
        left = self.forecasts.run_times[attempt.job.id].quantile(level, age) - age
        return (left if left > 0 else age + 1) / pace

    def _alive(self, jobs: Sequence[Submission], gpus: Floats, seconds: Floats) -> Floats:
        pace = [
            1.0 if size == job.gpus else acceleration(job.gpus, size)
            for job, size in zip(jobs, gpus.tolist(), strict=True)
        ]
        curves = [self.forecasts.run_times[job.id] for job in jobs]
        return chances_at(curves, seconds * np.array(pace)[:, None])
