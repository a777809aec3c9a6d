"""How a workload's pods are shared out among nodes. The planner gives a job the same GPUs of each node."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from gpuplan.integrations.kubernetes.devices import PodRequests
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.cluster import Node

# Pods that run together, counted by what each requests.
Stage: TypeAlias = Counter[PodRequests]


class Shape(NamedTuple):
    """A number of nodes, and what the job needs on each."""

    nodes: int
    each: PodRequests

    @property
    def gpus(self) -> int:
        return self.nodes * self.each.gpus


def stages_of(workload: Workload) -> list[Stage]:
    stages: dict[int, Stage] = {}
    for pod_set, asked in workload.gpu_sets:
        if pod_set.count:
            stages.setdefault(pod_set.stage, Counter())[asked] += pod_set.count
    return list(stages.values())


def gpus_in(stage: Stage) -> int:
    return sum(asked.gpus * count for asked, count in stage.items())


def pack(sizes: Sequence[int], room: Mapping[str, int]) -> list[str | None]:
    """A node for each pod of that many GPUs, or None if it finds no room. It is first fit, largest first.

    Once some of the pods have taken these places, packing the rest gives them the same places as before.
    """
    left, places = dict(sorted(room.items())), dict[int, str]()
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        if node := next((node for node, gpus in left.items() if gpus >= sizes[index]), None):
            places[index] = node
            left[node] -= sizes[index]
    return [places.get(index) for index in range(len(sizes))]


def gpus_used(stages: Sequence[Stage], room: Mapping[str, int]) -> dict[str, int] | None:
    """The most that any stage takes of each node, or None if one does not fit."""
    used = Counter[str]()
    for stage in stages:
        if gpus_in(stage) > sum(room.values()) or (on_nodes := _on_nodes(stage, room)) is None:
            return None
        used |= Counter({node: gpus_in(pods) for node, pods in on_nodes.items()})
    return dict(used)


def shape_of(stages: Sequence[Stage], nodes: Sequence[Node]) -> Shape | None:
    """The shape to ask of these nodes, or None if they hold none.

    Pods of one size get a node each, or share evenly if there are too few nodes. Any others get the shape
    that leaves the fewest GPUs over. So a master of 2 GPUs with two workers of 4 waits for two nodes with 6
    free, and is shown as 12 GPUs. Once it runs, it holds only its 10.
    """
    largest_node = max(node.gpus for node in nodes)
    if max(map(gpus_in, stages)) > largest_node * len(nodes):
        return None
    sizes = {asked.gpus for stage in stages for asked in stage}
    shapes = (_shape_at(stages, share) for share in range(max(sizes), largest_node + 1))
    held = [shape for shape in shapes if shape.nodes <= _most_nodes(nodes, shape.each.gpus)]
    even = (shape for shape in held if len(sizes) == 1 and shape.gpus == max(map(gpus_in, stages)))
    return next(even, None) or min(held, key=lambda shape: (shape.gpus, shape.nodes), default=None)


def _shape_at(stages: Sequence[Stage], share: int) -> Shape:
    on_nodes = [_on_nodes(stage, {f"{n:09}": share for n in range(stage.total())}) or {} for stage in stages]
    loads = [pods for each in on_nodes for pods in each.values()]
    cpus = max(sum(asked.cpus * count for asked, count in pods.items()) for pods in loads)
    memory_gb = max(sum(asked.memory_gb * count for asked, count in pods.items()) for pods in loads)
    return Shape(max(map(len, on_nodes)), PodRequests(share, cpus, memory_gb))


def _on_nodes(stage: Stage, room: Mapping[str, int]) -> dict[str, Stage] | None:
    pods, on_nodes = list(stage.elements()), dict[str, Stage]()
    for asked, node in zip(pods, pack([asked.gpus for asked in pods], room), strict=True):
        if node is None:
            return None
        on_nodes.setdefault(node, Counter())[asked] += 1
    return on_nodes


def _most_nodes(nodes: Sequence[Node], gpus: int) -> int:
    """The most nodes of one island that have that many GPUs."""
    return max(Counter((node.pool, node.island) for node in nodes if node.gpus >= gpus).values(), default=0)
