"""Placement: which nodes a job takes, and how many GPUs of each.

A block lies inside one island of one pool. It is part of one node, or several whole nodes, or, for a job that
states `gpus_per_node`, that many GPUs on each of its nodes. Only counts are chosen here, since a cluster
manager picks the GPUs itself.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from gpuplan.model.cluster import Node, by_pool
from gpuplan.model.eligibility import Eligibility
from gpuplan.model.jobs import GpusByNode, JobRequest

# What it costs to take that many GPUs of a node. Anything that can be sorted will do.
Cost: TypeAlias = Callable[[Node, int], Any]
_Shares: TypeAlias = list[tuple[Node, int]]  # The cheapest first.


class Block(NamedTuple):
    """Some nodes that hold a job, the GPUs that it takes of each, and the cost of the dearest."""

    cost: Any
    nodes: list[Node]
    gpus: list[int]


def find_block(
    nodes: Iterable[Node],
    room: Mapping[str, int],
    gpus: int,
    gpus_per_node: int | None = None,
    preference: Callable[[str], Any] | None = None,
) -> GpusByNode | None:
    """The block with the fewest nodes in the first pool that has one. `room` is each node's free GPUs.

    `preference` ranks nodes by name, lowest first. By default it is the tightest fit.
    """
    rank = preference or room.__getitem__
    for pool in by_pool(nodes).values():
        if found := list(blocks(pool, room, gpus, gpus_per_node, lambda node, _: rank(node.name))):
            best = min(found, key=lambda block: (len(block.nodes), block.cost))
            return {node.name: share for node, share in zip(best.nodes, best.gpus, strict=True)}
    return None


def cheapest_block(
    nodes: Sequence[Node],
    gpus: int,
    gpus_per_node: int | None,
    cost: Cost = lambda *_: 0,
    room: Mapping[str, int] | None = None,
) -> Block | None:
    """The block, in any pool, whose dearest node costs least. Without `room`, the nodes count as empty."""
    room = {node.name: node.gpus for node in nodes} if room is None else room
    return min(blocks(nodes, room, gpus, gpus_per_node, cost), key=attrgetter("cost"), default=None)


def block_for(job: JobRequest, rules: Eligibility, room: Mapping[str, int]) -> GpusByNode | None:
    """The tightest block for the job, at the size that it asks for, on the nodes that it may use."""
    return find_block(rules.usable_nodes(job), room, job.gpus, job.gpus_per_node)


def could_ever_start(job: JobRequest, rules: Eligibility) -> bool:
    """Whether the nodes that are up would hold the job if they were empty."""
    return cheapest_block(rules.usable_nodes(job), job.gpus, job.gpus_per_node) is not None


def blocks(
    nodes: Iterable[Node], room: Mapping[str, int], gpus: int, gpus_per_node: int | None, cost: Cost
) -> Iterator[Block]:
    """In each island, the cheapest block of each shape that the job may take."""
    islands = defaultdict(list)
    for node in nodes:
        islands[node.pool, node.island].append(node)
    for island in islands.values():
        found = [_equal_shares(island, room, gpus, min(gpus_per_node or gpus, gpus), cost)]
        if not gpus_per_node:
            found.append(_whole_nodes(island, room, gpus, cost))
        for shares in filter(None, found):
            yield Block(cost(*shares[-1]), [node for node, _ in shares], [share for _, share in shares])


def _equal_shares(island: list[Node], room: Mapping[str, int], gpus: int, share: int, cost: Cost) -> _Shares:
    count, rest = divmod(gpus, share)
    roomy = [node for node in island if room[node.name] >= share]
    if rest or len(roomy) < count:
        return []
    return [(node, share) for node in sorted(roomy, key=lambda node: cost(node, share))[:count]]


def _whole_nodes(island: list[Node], room: Mapping[str, int], gpus: int, cost: Cost) -> _Shares:
    """The cheapest empty nodes that add up exactly. Taking them greedily misses some, if sizes differ."""
    empty = [node for node in island if node.gpus < gpus and room[node.name] >= node.gpus]
    empty.sort(key=lambda node: cost(node, node.gpus))
    totals = [1]  # Bit n of an entry is set if some of the nodes before it add up to n.
    for node in empty:
        totals.append(totals[-1] | totals[-1] << node.gpus)
        if totals[-1] >> gpus & 1:
            break
    else:
        return []
    chosen = []
    for node, without_it in reversed(list(zip(empty, totals[:-1], strict=False))):
        if not without_it >> gpus & 1:
            chosen.append((node, node.gpus))
            gpus -= node.gpus
    return chosen[::-1]
