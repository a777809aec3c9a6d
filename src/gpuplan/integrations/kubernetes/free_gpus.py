"""The GPUs of each node, as they are handed to their owners one after another."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object
from gpuplan.model.jobs import Attempt


class Bypasser(NamedTuple):
    """A running job that is in no queue of gpuplan, and the GPUs that it is still to keep."""

    priority: int
    nodes: Counter[str]


class FreeGpus:
    """The GPUs that are still `free`. An owner with a priority may also take from `bypassers` below it."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.free = Counter({node.name: node.gpus for node in inventory.nodes.working.values()})
        self.bypassers: dict[str, Bypasser] = {}

    def take(self, node: str, gpus: int, priority: int | None = None) -> Counter[str]:
        taken = min(gpus, self.free[node])
        self.free[node] -= taken
        for _, nodes in self._below(priority) if taken < gpus else ():
            more = min(gpus - taken, nodes[node])
            nodes[node], taken = nodes[node] - more, taken + more
        return +Counter({node: taken})

    def take_for(self, pods: Iterable[Object]) -> Counter[str]:
        inventory = self._inventory
        return sum((self.take(inventory.nodes.of(pod), inventory.gpus_of(pod)) for pod in pods), Counter())

    def preemptible(self, priority: int) -> Counter[str]:
        return sum((nodes for _, nodes in self._below(priority)), Counter())

    def after_preemption(self, running: Iterable[Attempt]) -> list[Attempt]:
        """The attempts, less the GPUs that others have taken from them."""
        left: Mapping[str, Counter[str]] = {job_id: +each.nodes for job_id, each in self.bypassers.items()}
        shrunk = (replace(a, nodes=dict(left[a.job.id])) if a.job.id in left else a for a in running)
        return [attempt for attempt in shrunk if attempt.nodes]

    def _below(self, priority: int | None) -> list[Bypasser]:
        lower = (
            each for each in self.bypassers.values() if priority is not None and each.priority < priority
        )
        return sorted(lower, key=lambda each: each.priority)
