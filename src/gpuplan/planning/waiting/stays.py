"""Where a plan puts each job, and for how long."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from gpuplan.domain.cluster import node_of
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Job, Problem


class Stay(NamedTuple):
    """The job holds `gpus` from `start` up to `end`, which may lie past the horizon."""

    job: Job
    gpus: tuple[str, ...]
    nodes: Mapping[str, int]
    start: int
    end: int
    is_stopped: bool


def stays_of(problem: Problem, plan: Plan) -> dict[str, Stay]:
    jobs = {job.id: job for job in problem.jobs}
    speeds = {pool.name: pool.speed for pool in problem.pools}
    speed_on = {node.name: speeds.get(node.pool, 1.0) for node in problem.nodes}
    stays = {}
    for entry in plan.jobs:
        job, gpus, first = jobs[entry.id], entry.gpus, node_of(entry.gpus[0])
        nodes = Counter(map(node_of, gpus)) if len(gpus) > 1 else {first: 1}
        end = entry.start + problem.run_steps(job, len(gpus), speed_on.get(first, 1.0))
        is_stopped = entry.stop is not None
        stays[job.id] = Stay(
            job, gpus, nodes, entry.start, end if entry.stop is None else entry.stop, is_stopped
        )
    return stays


def service_floors(problem: Problem, plan: Plan) -> Counter[str]:
    """By pool: the GPUs on nodes that are up that services never give back."""
    down = {node.name for node in problem.nodes if node.state != "up"}
    floors = Counter[str]()
    for service, held in zip(problem.services, plan.services, strict=True):
        elsewhere = sum(node_of(gpu) in down for gpu in held.gpus[-1]) if down else 0
        floors[service.pool] += max(0, min(service.min_gpus, len(held.gpus[-1])) - elsewhere)
    return floors
