"""What the optional rules allow a waiting job now. Every policy's ledger obeys them."""

import math
from collections import Counter, defaultdict
from functools import cached_property

from gpuplan.config.settings import Settings
from gpuplan.forecast.priors.memory import gpu_memory_gb
from gpuplan.model.cluster import Node
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR

# Services move off a node this long before its maintenance, which leaves time for swap caps and warm-up.
MOVING_TIME = 3 * HOUR


class Admission:
    def __init__(self, settings: Settings, snapshot: Snapshot) -> None:
        self._settings, self._snapshot = settings, snapshot
        self._quotas = {team.name: team for team in settings.teams if team.quota is not None}
        self.claims: dict[str, JobSpec] = {}  # By team: a job for which its others must leave quota.
        self._held = Counter[str]()
        self._cpus, self._memory = defaultdict[str, float](float), defaultdict[str, float](float)
        self._has_limits = any((node.cpus, node.memory_gb) != (None, None) for node in snapshot.nodes)
        self.drained = frozenset(node.name for node in snapshot.nodes if node.state != "up")
        for attempt in snapshot.running if self._quotas or self._has_limits else ():
            self.count(attempt)

    def count(self, attempt: Attempt, times: int = 1) -> None:
        """Count a job in, or with -1 out."""
        self._held[attempt.job.team] += times * attempt.gpus
        if self.claims.get(attempt.job.team) is attempt.job:
            del self.claims[attempt.job.team]
        for node in attempt.nodes:
            self._cpus[node] += times * attempt.job.cpus
            self._memory[node] += times * attempt.job.memory_gb

    def is_ready(self, job: JobSpec) -> bool:
        if not job.managed or (job.earliest and job.earliest > self._snapshot.time):
            return False
        return not job.after or self._unfinished.isdisjoint(job.after)

    def allows(self, job: JobSpec, gpus: int) -> bool:
        if (team := self._quotas.get(job.team)) is None:
            return self.is_ready(job)
        claim = self.claims.get(job.team)
        claimed = claim.gpus if claim and claim.id != job.id else 0
        return gpus + claimed <= self.quota_left(job.team) + team.borrow and self.is_ready(job)

    def is_crowded_out(self, job: JobSpec) -> bool:
        """Whether other jobs' CPUs or memory keep it off some node."""
        return self.barred(job, 0) > self.unfit(job) | self.in_maintenance(0)

    def quota_left(self, team: str) -> float:
        """Negative while it borrows."""
        quota = self._quotas[team].quota if team in self._quotas else None
        return math.inf if quota is None else quota - self._held[team]

    def unfit(self, job: JobSpec) -> frozenset[str]:
        """The nodes that would not take it even if they were empty."""
        if not (job.nodes or job.gpu_memory_gb or (self._has_limits and (job.cpus or job.memory_gb))):
            return self.drained
        named = set(job.nodes)
        return self.drained | {
            node.name
            for node in self._snapshot.nodes
            if (named and node.name not in named)
            or job.gpu_memory_gb > self._gpu_memory[node.pool]
            or not _has_room(node, job.cpus, job.memory_gb)
        }

    def barred(self, job: JobSpec, run_seconds: float) -> frozenset[str]:
        """The nodes that it may not start on now."""
        barred = self.unfit(job) | self.in_maintenance(run_seconds)
        if not (self._has_limits and (job.cpus or job.memory_gb)):
            return barred
        return barred | {node.name for node in self._snapshot.nodes if not self._joins(job, node)}

    def in_maintenance(self, within_seconds: float) -> frozenset[str]:
        if not self._snapshot.maintenance:
            return frozenset()
        now = self._snapshot.time
        windows = (w for w in self._snapshot.maintenance if w.overlaps(now, now + within_seconds))
        return frozenset(node for window in windows for node in window.nodes)

    @cached_property
    def leaving(self) -> frozenset[str]:
        """The nodes that services should move off."""
        return self.in_maintenance(MOVING_TIME)

    @cached_property
    def _unfinished(self) -> set[str]:
        snapshot = self._snapshot
        return {job.id for job in snapshot.waiting} | {attempt.job.id for attempt in snapshot.running}

    @cached_property
    def _gpu_memory(self) -> dict[str, float]:
        pools = map(self._settings.pool, {node.pool for node in self._snapshot.nodes})
        return {pool.name: gpu_memory_gb(pool.gpu_type, pool.gpu_memory_gb) or math.inf for pool in pools}

    def _joins(self, job: JobSpec, node: Node) -> bool:
        cpus = job.cpus and job.cpus + self._cpus[node.name]
        return _has_room(node, cpus, job.memory_gb and job.memory_gb + self._memory[node.name])


def _has_room(node: Node, cpus: float, memory_gb: float) -> bool:
    lacks_cpus = node.cpus is not None and cpus > node.cpus + 1e-9
    return not lacks_cpus and (node.memory_gb is None or memory_gb <= node.memory_gb + 1e-9)
