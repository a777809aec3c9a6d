"""Why a job could not start even if no other job ran."""

from collections.abc import Mapping
from dataclasses import replace

from gpuplan.domain.cluster import Node, by_pool
from gpuplan.domain.problem import Job, Problem
from gpuplan.planning.waiting.fit import cheapest_block, eligible, lacks
from gpuplan.planning.waiting.wording import gpu_count, listed, named


def misfit(problem: Problem, job: Job, floors: Mapping[str, int]) -> str | None:
    """None if it could. `floors` are the GPUs of each pool that services never give back."""
    nodes = eligible(problem, job)
    if not _fits(nodes, job):
        return f"It can never fit: {_hardware(problem, job)}."
    up = by_pool(node for node in nodes if node.state == "up")
    sizes = {pool: size for pool in up if (size := _fits(up[pool], job))}
    if not sizes:
        return f"It cannot fit while {down_nodes(nodes)}."
    gpus = {pool: sum(n.gpus for n in problem.nodes if (n.pool, n.state) == (pool, "up")) for pool in sizes}
    left = {pool: gpus[pool] - floors[pool] for pool in sizes}
    possible = [size for pool, size in sizes.items() if size <= left[pool]]
    if not possible:
        services = named("service", (s.name for s in problem.services if s.pool in sizes and s.min_gpus))
        return (
            f"It can never fit: it needs {gpu_count(min(sizes.values()))}, and the minimum of {services} "
            f"leaves {max(left.values())}."
        )
    for team in problem.teams:
        if team.name == job.team and team.most_gpus < min(possible):
            return (
                f"It can never fit: it needs {gpu_count(min(possible))}, and the quota of team {team.name} "
                f"allows {team.most_gpus}{' with borrowing' * bool(team.borrow)}."
            )
    return None


def down_nodes(nodes: list[Node]) -> str:
    states = {state: [node.name for node in nodes if node.state == state] for state in ("drained", "failed")}
    verbs = {"drained": ("is", "are"), "failed": ("has", "have")}
    return listed(
        f"{named('node', names)} {verbs[state][len(names) > 1]} {state}"
        for state, names in states.items()
        if names
    )


def _fits(nodes: list[Node], job: Job) -> int:
    """The smallest size that does, or 0."""
    return next((size for size in job.sizes() if cheapest_block(nodes, job, size)), 0)


def _hardware(problem: Problem, job: Job) -> str:
    """Apply the job's demands one by one, and name the first that leaves it no block."""
    nodes = [node for node in problem.nodes if job.may_use(node.pool)]
    if not nodes:
        return f"no node is in pool {' or '.join(job.pools)}" if job.pools else "there are no nodes"
    size = job.sizes()[0]
    if not _fits([replace(node, island="") for node in nodes], job):
        return _shape(problem, job, size, nodes)
    if not _fits(nodes, job):
        return f"it needs {gpu_count(size)} in one island of fabric, and no island has such a block"
    if not _fits(nodes := [node for node in nodes if problem.suits(job, node.pool)], job):
        return f"it needs {job.gpu_memory_gb:g} GB of GPU memory, and no pool with room for it has that"
    if not _fits(nodes := [node for node in nodes if not job.nodes or node.name in job.nodes], job):
        return f"it may use only {named('node', job.nodes)}, where it has no block of {gpu_count(size)}"
    if not _fits([node for node in nodes if not lacks(node, job.cpus, 0)], job):
        return f"it needs {job.cpus:g} CPUs on each of its nodes, and too few nodes have that"
    return f"it needs {job.memory_gb:g} GB of memory on each of its nodes, and too few nodes have that"


def _shape(problem: Problem, job: Job, size: int, nodes: list[Node]) -> str:
    largest = max(sum(node.gpus for node in pool) for pool in by_pool(nodes).values())
    if size > largest:
        where = "the cluster" if len(by_pool(problem.nodes)) == 1 else "the largest pool that it may use"
        return f"it needs {gpu_count(size)}, and {where} has {largest:,}"
    if job.gpus_per_node:
        return f"no set of nodes gives {size} GPUs at {job.gpus_per_node} on each"
    return f"no node has {size} GPUs, and no whole nodes add up to {size}"
