"""Where a job's shape fits, counted in nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from gpuplan.domain.cluster import Node
from gpuplan.domain.problem import Job, Problem

Cost: TypeAlias = Callable[[Node, int], float]  # Of taking that many GPUs of the node.

# Waiting jobs that agree on these fit in the same places.
shape_of = attrgetter(
    "gpus", "min_gpus", "max_gpus", "gpus_per_node", "pools", "nodes", "gpu_memory_gb", "cpus", "memory_gb"
)


class Block(NamedTuple):
    """`cost` is that of its dearest node."""

    cost: float
    nodes: list[Node]


def eligible(problem: Problem, job: Job) -> list[Node]:
    """The nodes that the job could use if they were empty and up."""
    pools = {pool for pool in {node.pool for node in problem.nodes} if problem.suits(job, pool)}
    nodes = [
        node for node in problem.nodes if node.pool in pools and (not job.nodes or node.name in job.nodes)
    ]
    return [node for node in nodes if not lacks(node, job.cpus, job.memory_gb)] if asks(job) else nodes


def asks(job: Job) -> bool:
    return bool(job.cpus or job.memory_gb)


def lacks(node: Node, cpus: float, memory_gb: float) -> str:
    """What the node has too little of, if anything."""
    if node.cpus is not None and cpus > node.cpus + 1e-9:
        return "CPUs"
    return "memory" if node.memory_gb is not None and memory_gb > node.memory_gb + 1e-9 else ""


def cheapest_block(nodes: Iterable[Node], job: Job, size: int, cost: Cost = lambda *_: 0) -> Block | None:
    islands = defaultdict(list)
    for node in nodes:
        islands[node.pool, node.island].append(node)
    per_node = min(job.gpus_per_node or 0, size)
    blocks = (block for island in islands.values() for block in _blocks(island, size, per_node, cost))
    return min(blocks, key=attrgetter("cost"), default=None)


def _blocks(island: list[Node], size: int, per_node: int, cost: Cost) -> Iterator[Block]:
    each = per_node or size
    count, rest = divmod(size, each)
    roomy = sorted((node for node in island if node.gpus >= each), key=lambda node: cost(node, each))
    if len(roomy) >= count and not rest:
        yield Block(cost(roomy[count - 1], each), roomy[:count])
    if not per_node:
        small = sorted((node for node in island if node.gpus < size), key=lambda node: cost(node, node.gpus))
        if whole := _first_that_add_up(small, size):
            yield Block(cost(whole[0], whole[0].gpus), whole)


def _first_that_add_up(nodes: list[Node], size: int) -> list[Node]:
    """The last one needed comes first."""
    totals = [1]  # Bit n is set if some of the nodes so far add up to n.
    for node in nodes:
        totals.append(totals[-1] | totals[-1] << node.gpus)
        if totals[-1] >> size & 1:
            break
    else:
        return []
    chosen = []
    for index in reversed(range(len(totals) - 1)):
        if not totals[index] >> size & 1:
            chosen.append(nodes[index])
            size -= nodes[index].gpus
    return chosen
