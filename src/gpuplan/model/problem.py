"""A problem: what the optimizer is asked to solve, in steps and named GPUs.

It is read from a problem file. The scheduler also builds one from a snapshot, to check and explain its plan.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from typing import TypeVar

from gpuplan.model.cluster import DEFAULT_POOL, Maintenance, Node, Pool, Team
from gpuplan.model.eligibility import OBSTACLES, Eligibility
from gpuplan.model.jobs import DEFAULT_SPEEDUP, JobRequest
from gpuplan.model.wording import counted

AnyJob = TypeVar("AnyJob", bound=JobRequest)


@dataclass(frozen=True, slots=True)
class Job(JobRequest):
    """A job in a problem: what it asks for, how long it runs, and when it may start."""

    hours: float
    """Its run time on `gpus` GPUs. For a running job, it is the time that remains."""
    _: KW_ONLY
    holding: tuple[str, ...] = ()
    """The GPUs that it is running on, such as `node-0/3`. A waiting job has none."""
    speedup: float = DEFAULT_SPEEDUP
    """Each doubling of its GPUs divides its run time by this."""
    release_step: int = 0
    """The first step in which it may start."""
    deadline_step: int | None = None
    """It should have ended by the start of this step."""
    lost_hours: float = 0.5
    """The hours of its work that a stop loses."""
    min_gpus: int = 0
    """The smallest of its sizes that its model fits on."""

    def sizes(self) -> list[int]:
        if self.holding:
            return [len(self.holding)]
        return doublings(max(self.gpus, self.min_gpus), self.max_gpus)

    def hours_on(self, size: int, speed: float = 1.0) -> float:
        """A running job's `hours` are those that it has left where it is."""
        if self.holding:
            return self.hours
        return self.hours / (speed * acceleration(self.gpus, size, self.speedup))


@dataclass(frozen=True, slots=True)
class Service:
    """A real-time inference service in a problem, with its demand in GPUs for each step.

    It holds whole replicas, each inside one node unless it has several pods of `pod_gpus`. `swaps_spent`
    comes off the cap of step 0.
    """

    name: str
    demand: tuple[float, ...]
    min_gpus: int
    max_gpus: int
    swap_cap: int
    priority: float = 1.0
    holding: tuple[str, ...] = ()
    pool: str = DEFAULT_POOL
    replica_gpus: int = 1
    swaps_spent: int = 0
    pod_gpus: int | None = None

    def swaps_allowed(self, step: int) -> int:
        return self.swap_cap if step else max(0, self.swap_cap - self.swaps_spent)


@dataclass(frozen=True, slots=True)
class MaintenanceSteps(Maintenance):
    """A maintenance window whose times are a problem's steps. It may lie past the horizon."""

    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Problem:
    """A cluster and its workloads over `horizon_steps` steps.

    Work is worth half as much for each `half_life_hours` that it is put off, and a service's unmet GPU-hour
    costs `penalty` times its priority.
    """

    nodes: tuple[Node, ...]
    services: tuple[Service, ...] = ()
    jobs: tuple[Job, ...] = ()
    step_minutes: float = 30
    horizon_steps: int = 48
    half_life_hours: float = 12
    penalty: float = 8
    pools: tuple[Pool, ...] = ()
    teams: tuple[Team, ...] = ()
    maintenance: tuple[MaintenanceSteps, ...] = ()

    @property
    def step_hours(self) -> float:
        return self.step_minutes / 60

    @property
    def decay(self) -> float:
        """What work is worth, as a share of the same work a step earlier."""
        return math.pow(0.5, self.step_hours / self.half_life_hours)

    def pool(self, name: str) -> Pool:
        return next((pool for pool in self.pools if pool.name == name), None) or Pool(name)

    def eligibility(self) -> Eligibility:
        return Eligibility(self.nodes, self.pool, self.teams, self.maintenance)

    def suits(self, job: Job, pool: str) -> bool:
        return job.may_use(pool) and self.pool(pool).has_memory(job.gpu_memory_gb)

    def under_maintenance(self, step: int) -> set[str]:
        """The nodes that are closed in that step. The checker asks here, and so not `Eligibility`."""
        windows = (window for window in self.maintenance if window.overlaps(step, step + 1))
        return {node for window in windows for node in window.nodes}

    def run_steps(self, job: Job, size: int, speed: float = 1.0) -> int:
        return max(1, math.ceil(job.hours_on(size, speed) / self.step_hours - 1e-9))


def describe(problem: Problem) -> str:
    """Its size, in one line."""
    gpus, running = sum(node.gpus for node in problem.nodes), sum(bool(job.holding) for job in problem.jobs)
    return (
        f"{counted(gpus, 'GPU')} on {counted(len(problem.nodes), 'node')}, "
        f"{counted(len(problem.services), 'service')}, {counted(len(problem.jobs), 'job')} "
        f"({running:,} running), {counted(problem.horizon_steps, 'step')} of {problem.step_minutes:g} min"
    )


# Waiting jobs that agree on these fit in the same places.
shape_of = attrgetter("gpus", "min_gpus", "max_gpus", "gpus_per_node", *OBSTACLES)


def dependencies_first(jobs: Sequence[AnyJob]) -> list[AnyJob]:
    """The jobs in their order, but each after those that it depends on. A cycle's jobs are left out."""
    if not any(job.after for job in jobs):
        return list(jobs)
    ids = {job.id for job in jobs}
    missing = [ids.intersection(job.after) for job in jobs]
    followers = defaultdict(list)
    for index, others in enumerate(missing):
        for other in others:
            followers[other].append(index)
    ready, ordered = [index for index, others in enumerate(missing) if not others], []
    while ready:
        ordered.append(job := jobs[heapq.heappop(ready)])
        for index in followers[job.id]:
            missing[index].remove(job.id)
            if not missing[index]:
                heapq.heappush(ready, index)
    return ordered


def doublings(gpus: int, max_gpus: int | None) -> list[int]:
    sizes = [gpus]
    while sizes[-1] * 2 <= (max_gpus or gpus):
        sizes.append(sizes[-1] * 2)
    return sizes


def acceleration(gpus: int, size: int, speedup: float = DEFAULT_SPEEDUP) -> float:
    """How many times faster a job that asked for `gpus` runs on `size`."""
    return math.pow(speedup, math.log2(size / gpus))
