"""The jobs still waiting when a replay ends. Ending their waits there would flatter a small cluster."""

import heapq
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import count

from gpuplan.control.placement import find_block
from gpuplan.domain.cluster import Node, by_pool
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import GpusByNode, Submission
from gpuplan.reporting.trace import Trace

Pools = Mapping[str, Sequence[Node]]


def too_big(jobs: Iterable[Submission], nodes: Sequence[Node]) -> list[Submission]:
    """The jobs that would not fit even if the cluster were empty."""
    pools, room = by_pool(nodes), {node.name: node.gpus for node in nodes}
    return [job for queue in _by_shape(jobs) if not _block(queue[0], pools, room) for job in queue]


def late_starts(
    trace: Trace, waiting: Iterable[Submission], run_seconds: Mapping[str, float]
) -> dict[str, Instant]:
    """When first fit would start them, if no more came and the services kept what they hold at the end.

    A job that never finds room is left out.
    """
    nodes = trace.settings.cluster_nodes()
    pools, room = by_pool(nodes), {node.name: node.gpus for node in nodes}
    ends: list[tuple[Instant, int, GpusByNode]] = []
    tie_break = count()

    def take(block: GpusByNode, sign: int = 1) -> None:
        room.update({node: room[node] - sign * gpus for node, gpus in block.items()})

    def run(block: GpusByNode, until: Instant) -> None:
        take(block)
        heapq.heappush(ends, (until, next(tie_break), block))

    for holdings in trace.holdings.values():
        take(holdings[-1].nodes)
    for attempt in trace.attempts:
        if attempt.ended and attempt.ended >= trace.end:
            run(attempt.nodes, attempt.ended)

    now, starts, queues = trace.end, {}, _by_shape(waiting)
    while queues := sorted(filter(None, queues), key=lambda queue: queue[0].submitted):
        for queue in queues:
            if block := _block(queue[0], pools, room):
                job = queue.popleft()
                starts[job.id] = now
                run(block, now + run_seconds[job.id])
                break
        else:
            if not ends:
                break
            now, _, freed = heapq.heappop(ends)
            take(freed, sign=-1)
    return starts


def _by_shape(jobs: Iterable[Submission]) -> list[deque[Submission]]:
    """Where the first job of a shape does not fit, none does."""
    queues: dict[object, deque[Submission]] = {}
    for job in jobs:
        queues.setdefault((job.gpus, job.gpus_per_node, job.pools), deque()).append(job)
    return list(queues.values())


def _block(job: Submission, pools: Pools, room: Mapping[str, int]) -> GpusByNode | None:
    usable = (nodes for pool, nodes in pools.items() if job.may_use(pool))
    return next(
        filter(None, (find_block(nodes, room, job.gpus, job.gpus_per_node) for nodes in usable)), None
    )
