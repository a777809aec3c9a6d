"""Which nodes a job takes. A live cluster is placed by node and count, as its manager picks the GPUs.

Where a job's shape fits, counted in nodes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from gpuplan.model.cluster import Node
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.problem import Job, Problem

Cost: TypeAlias = Callable[[Node, int], float]  # Of taking that many GPUs of the node.

# Waiting jobs that agree on these fit in the same places.
shape_of = attrgetter(
    "gpus", "min_gpus", "max_gpus", "gpus_per_node", "pools", "nodes", "gpu_memory_gb", "cpus", "memory_gb"
)


def find_block(
    nodes: Sequence[Node],
    room: Mapping[str, int],
    gpus: int,
    gpus_per_node: int | None = None,
    preference: Callable[[str], Any] | None = None,
) -> GpusByNode | None:
    """Part of one node, several whole nodes, or the job's own shape. By default, the tightest fit."""
    rank = preference or room.__getitem__
    islands = dict.fromkeys(node.island for node in nodes)
    if len(islands) <= 1:
        return _block_in_island(nodes, room, gpus, gpus_per_node, rank)
    blocks = (
        _block_in_island([node for node in nodes if node.island == island], room, gpus, gpus_per_node, rank)
        for island in islands
    )
    return min(filter(None, blocks), key=lambda block: (len(block), max(map(rank, block))), default=None)


def _block_in_island(
    nodes: Sequence[Node],
    room: Mapping[str, int],
    gpus: int,
    gpus_per_node: int | None,
    rank: Callable[[str], Any],
) -> GpusByNode | None:
    share = gpus_per_node or gpus
    fitting = [node.name for node in nodes if room[node.name] >= share]
    if len(fitting) * share >= gpus:
        return dict.fromkeys(sorted(fitting, key=rank)[: gpus // share], share)
    if gpus_per_node:
        return None
    empty = [node for node in nodes if room[node.name] >= node.gpus]
    return _whole_nodes(sorted(empty, key=lambda node: rank(node.name)), gpus)


def _whole_nodes(nodes: Sequence[Node], gpus: int) -> GpusByNode | None:
    """The earliest nodes that add up exactly, which taking them greedily misses when their sizes differ."""
    if sum(node.gpus for node in nodes) < gpus:
        return None
    ways: dict[int, tuple[Node, ...]] = {0: ()}
    for node in nodes:
        for total, chosen in list(ways.items()):
            if total + node.gpus <= gpus:
                ways.setdefault(total + node.gpus, (*chosen, node))
        if gpus in ways:
            return {node.name: node.gpus for node in ways[gpus]}
    return None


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
