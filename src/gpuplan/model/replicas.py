"""A service's replicas, each of one pod or several. Every pod has `pod_gpus` of one node."""

from collections import Counter
from collections.abc import Iterable, Mapping

from gpuplan.model.jobs import GpusByNode


def place_replicas(room: Mapping[str, int], most_gpus: int, replica_gpus: int, pod_gpus: int) -> GpusByNode:
    """As many whole replicas as `room` and `most_gpus` allow, on its first nodes."""
    usable = {node: gpus - gpus % pod_gpus for node, gpus in room.items() if gpus >= pod_gpus}
    left = max(min(most_gpus, sum(usable.values())), 0) // replica_gpus * replica_gpus
    placed = {}
    for node, gpus in usable.items():
        if left:
            placed[node] = min(left, gpus)
            left -= placed[node]
    return placed


def replicas_in(holding: GpusByNode, replica_gpus: int, known: Iterable[GpusByNode] = ()) -> list[GpusByNode]:
    """The replicas that make up a holding: those of `known` that are still in it, and then any others."""
    left, replicas = Counter(holding), list[GpusByNode]()
    for replica in known:
        if all(left[node] >= gpus for node, gpus in replica.items()):
            replicas.append(replica)
            left.subtract(replica)
    others = list(left.elements())
    starts = range(0, len(others) - replica_gpus + 1, replica_gpus)
    return [*replicas, *(Counter(others[start : start + replica_gpus]) for start in starts)]
