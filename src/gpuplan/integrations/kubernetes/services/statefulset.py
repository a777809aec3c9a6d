"""The StatefulSet, whose replicas are numbered. It loses the highest ordinal first."""

from gpuplan.integrations.kubernetes.objects import Object, controller_of, uid_of
from gpuplan.integrations.kubernetes.resources import Resource
from gpuplan.integrations.kubernetes.services.interface import Replica, Service
from gpuplan.model.jobs import GpusByNode

# A pod's name or label is its user's to write, so it may give any ordinal.
MOST_REPLICAS = 100_000


class StatefulSet(Service):
    """Each replica is one pod. The highest ordinal goes first, and replicas are never moved."""

    resource = Resource("apps/v1", "StatefulSet", "statefulsets")

    def owns(self, pod: Object) -> bool:
        return controller_of(pod).get("uid") == uid_of(self.obj)

    def index_of(self, pod: Object) -> int | None:
        """The place of the pod's replica, from 0."""
        ordinal, first = pod["metadata"]["name"].rpartition("-")[2], self.obj["spec"].get("ordinals", {})
        return int(ordinal) - first.get("start", 0) if ordinal.isdecimal() else None

    def replicas(self) -> list[Replica]:
        replicas: list[Replica] = []
        for pod in self.placed_pods:
            if (index := self.index_of(pod)) is not None and 0 <= index < MOST_REPLICAS:
                replicas += ([] for _ in range(index + 1 - len(replicas)))
                replicas[index].append(pod)
        return replicas

    def resize_for(self, holding: GpusByNode) -> tuple[list[Replica], int]:
        """Only the holding's size counts, since the order decides which replicas go."""
        wanted = sum(holding.values()) // self.replica_gpus
        in_pool = [index for index, replica in enumerate(self.kept) if self.is_in_pool(replica)]
        count = in_pool[wanted] if wanted < len(in_pool) else len(self.kept) + wanted - len(in_pool)
        return list(filter(None, self.kept[count:])), count
