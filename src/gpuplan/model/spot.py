"""Keeping the jobs that cannot be stopped off spot nodes, which may be taken away at any time."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache

from gpuplan.model.cluster import Node
from gpuplan.model.jobs import JobSpec
from gpuplan.model.placement import cheapest_block
from gpuplan.model.snapshot import Snapshot

# No nodes at all would mean any node.
NO_NODE_OFF_SPOT = "(none that is not spot)"


def kept_off_spot(snapshot: Snapshot, spot: Collection[str], may_go: Callable[[JobSpec], bool]) -> Snapshot:
    """The snapshot, with each job that gpuplan starts kept off the `spot` nodes, unless it `may_go` there.

    One that has room nowhere else is not planned, and `unplanned` says why.
    """
    if not spot:
        return snapshot

    @cache
    def left(
        pools: tuple[str, ...], names: tuple[str, ...], gpus: int, gpus_per_node: int | None
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The pools and nodes that are left to a job."""
        usable = [
            n for n in snapshot.nodes if (not pools or n.pool in pools) and (not names or n.name in names)
        ]
        firm = [node for node in usable if node.name not in spot]
        if len(firm) == len(usable):
            return pools, names
        if not firm or (_holds(usable, gpus, gpus_per_node) and not _holds(firm, gpus, gpus_per_node)):
            return pools, (NO_NODE_OFF_SPOT,)
        kept = tuple(dict.fromkeys(node.pool for node in firm))
        is_all = len(firm) == sum(node.pool in kept for node in snapshot.nodes)
        return kept, () if is_all else tuple(node.name for node in firm)

    waiting, reasons = [], {}
    for job in snapshot.waiting:
        if job.managed and not may_go(job):
            pools, nodes = left(job.pools, job.nodes, job.gpus, job.gpus_per_node)
            waiting.append(replace(job, pools=pools, nodes=nodes))
            if NO_NODE_OFF_SPOT in nodes and job.id not in snapshot.unplanned:
                reasons[job.id] = (
                    f"Job {job.id} fits only on spot nodes, which take only checkpointable jobs that can be "
                    "requeued. If it saves checkpoints, mark it checkpointable."
                )
        else:
            waiting.append(job)
    warnings = [*snapshot.warnings, *list(reasons.values())[:1]]
    unplanned = {**snapshot.unplanned, **reasons}
    return replace(snapshot, waiting=waiting, spot=frozenset(spot), unplanned=unplanned, warnings=warnings)


def _holds(nodes: list[Node], gpus: int, gpus_per_node: int | None) -> bool:
    return cheapest_block(nodes, gpus, gpus_per_node) is not None
