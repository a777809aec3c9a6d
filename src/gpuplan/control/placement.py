"""Which nodes a job takes. A live cluster is placed by node and count, as its manager picks the GPUs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuplan.domain.cluster import Node
from gpuplan.domain.workloads import GpusByNode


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
