"""Where and when a job may run: the rules on hardware, CPUs and memory, team quotas and maintenance.

The live scheduler, the baselines, the simulation and the explanations all ask here. Only the checker and the
two solvers state these rules again, each in the form that it needs.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from itertools import chain
from operator import attrgetter
from typing import Literal, TypeAlias

from gpuplan.model.cluster import Maintenance, Node, Pool, Team, by_pool
from gpuplan.model.jobs import JobRequest

# Shares of a CPU that add up on paper may not in floating point.
ROUNDING = 1e-9

Resource: TypeAlias = Literal["cpus", "memory_gb"]
# The field of a job that keeps it off a node.
Obstacle: TypeAlias = Literal["pools", "gpu_memory_gb", "nodes"] | Resource
# In the order in which they are checked.
OBSTACLES: tuple[Obstacle, ...] = ("pools", "gpu_memory_gb", "nodes", "cpus", "memory_gb")

# Jobs that agree on these may use the same nodes.
requirements_of = attrgetter(*OBSTACLES)


class Occupancy:
    """What the jobs that run at one moment hold: GPUs by team, and CPUs and memory by node."""

    def __init__(self) -> None:
        self.team_gpus = Counter[str]()
        self._cpus, self._memory_gb = defaultdict[str, float](float), defaultdict[str, float](float)

    def add(self, job: JobRequest, nodes: Iterable[str], gpus: int, times: int = 1) -> None:
        """Count a job in, or with `times=-1` out."""
        self.team_gpus[job.team] += times * gpus
        for node in nodes if job.minds_neighbours else ():
            self._cpus[node] += times * job.cpus
            self._memory_gb[node] += times * job.memory_gb

    def copy(self) -> "Occupancy":
        other = Occupancy()
        other.team_gpus = self.team_gpus.copy()
        other._cpus, other._memory_gb = self._cpus.copy(), self._memory_gb.copy()
        return other

    def left_beside(self, job: JobRequest, node: Node) -> tuple[float, float]:
        """The CPUs and the memory that the node would have left with this job on it too."""
        cpus = math.inf if node.cpus is None else node.cpus - self._cpus[node.name] - job.cpus
        memory_gb = math.inf if node.memory_gb is None else node.memory_gb - self._memory_gb[node.name]
        return cpus, memory_gb - job.memory_gb

    def shortage(self, job: JobRequest, node: Node) -> Resource | None:
        """What the node has too little of for one more job. A job is never short of what it does not need."""
        if job.cpus and node.cpus is not None and self._cpus[node.name] + job.cpus > node.cpus + ROUNDING:
            return "cpus"
        if not job.memory_gb or node.memory_gb is None:
            return None
        return "memory_gb" if self._memory_gb[node.name] + job.memory_gb > node.memory_gb + ROUNDING else None


class Eligibility:
    """The rules of one cluster. Times are instants or steps, as those of `maintenance` are."""

    def __init__(
        self,
        nodes: Sequence[Node],
        pool: Callable[[str], Pool],
        teams: Iterable[Team] = (),
        maintenance: Sequence[Maintenance] = (),
    ) -> None:
        self._nodes, self._pool, self._maintenance = nodes, cache(pool), maintenance
        self.teams = {team.name: team for team in teams if team.quota is not None}
        self._empty = Occupancy()
        self._suitable: dict[object, list[Node]] = {}

    def obstacle(self, job: JobRequest, node: Node) -> Obstacle | None:
        """What would keep the job off the node even if the node were empty and up."""
        if not job.may_use(node.pool):
            return "pools"
        if job.gpu_memory_gb and not self._pool(node.pool).has_memory(job.gpu_memory_gb):
            return "gpu_memory_gb"
        if job.nodes and node.name not in job.nodes:
            return "nodes"
        return self._empty.shortage(job, node)

    def suitable_nodes(self, job: JobRequest) -> list[Node]:
        """The nodes that have no obstacle for the job, pool by pool. Some may be drained or have failed."""
        if not any(key := requirements_of(job)):
            return self._pool_by_pool
        if key not in self._suitable:
            self._suitable[key] = [node for node in self._pool_by_pool if not self.obstacle(job, node)]
        return self._suitable[key]

    def usable_nodes(self, job: JobRequest) -> list[Node]:
        """The suitable nodes that are up."""
        return [node for node in self.suitable_nodes(job) if node.state == "up"]

    def windows(self, start: float, end: float) -> list[Maintenance]:
        """The maintenance that a run from `start` to `end` must keep clear of."""
        return [window for window in self._maintenance if window.overlaps(start, end)]

    def closed_nodes(self, start: float, end: float) -> frozenset[str]:
        """The nodes that are under maintenance at any time from `start` to `end`."""
        return frozenset(node for window in self.windows(start, end) for node in window.nodes)

    def team_cap(self, job: JobRequest) -> float:
        """The most GPUs that the job's team may hold, with what it may borrow."""
        return self.teams[job.team].most_gpus if job.team in self.teams else math.inf

    def within_cap(self, job: JobRequest, gpus: int, beside: Occupancy | None = None) -> bool:
        """Whether the job's team may take `gpus` more, beside what it holds."""
        return (beside or self._empty).team_gpus[job.team] + gpus <= self.team_cap(job)

    @cached_property
    def limits_neighbours(self) -> bool:
        """Whether a node here can be too crowded for a job that `minds_neighbours`."""
        return any((node.cpus, node.memory_gb) != (None, None) for node in self._nodes)

    @cached_property
    def _pool_by_pool(self) -> list[Node]:
        return list(chain.from_iterable(by_pool(self._nodes).values()))
