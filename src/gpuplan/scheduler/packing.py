"""Choosing among the blocks that would hold a job, by what each leaves for the jobs that come after it."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence

from gpuplan.model.cluster import Node
from gpuplan.model.eligibility import Occupancy
from gpuplan.model.jobs import GpusByNode, JobSpec
from gpuplan.model.placement import blocks


def best_block(
    job: JobSpec,
    gpus: int,
    nodes: Sequence[Node],
    room: Mapping[str, int],
    free: Mapping[str, int],
    occupancy: Occupancy,
    spot: Container[str],
) -> GpusByNode | None:
    """The block that harms later jobs least. `room` is each node's `free` GPUs and what services can vacate.

    In order, it takes the fewest nodes, breaks no empty node, prefers `spot` nodes, uses the island with the
    least to offer a large job, leaves no GPUs without CPUs or memory, moves the fewest replicas, and is the
    tightest fit.
    """
    whole = empty_gpus_by_island(nodes, room)

    def harm(node: Node, share: int) -> tuple[float, ...]:
        is_empty, left = room[node.name] == node.gpus, room[node.name] - share
        cpus, memory_gb = occupancy.left_beside(job, node)
        return (
            is_empty,
            node.name not in spot,
            whole[node.island] * is_empty,
            _stranded_gpus(node, left, cpus, memory_gb),
            max(share - free[node.name], 0),
            left,
            memory_gb,
            cpus,
        )

    found = blocks(nodes, room, gpus, job.gpus_per_node, harm)
    best = min(found, key=lambda block: (len(block.nodes), block.cost), default=None)
    return best and {node.name: share for node, share in zip(best.nodes, best.gpus, strict=True)}


def empty_gpus_by_island(nodes: Sequence[Node], room: Mapping[str, int]) -> Counter[str]:
    """The largest job that each island of one pool could take on whole nodes."""
    whole = Counter[str]()
    for node in nodes:
        if room[node.name] == node.gpus:
            whole[node.island] += node.gpus
    return whole


def _stranded_gpus(node: Node, gpus: int, cpus: float, memory_gb: float) -> int:
    """How many of a node's free GPUs would lack their share of its CPUs or memory."""
    share = min(cpus / (node.cpus or 1), memory_gb / (node.memory_gb or 1), 1)
    return max(gpus - math.ceil(share * node.gpus), 0)
