"""What gpuplan needs of a kind of service."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self, TypeAlias

from gpuplan.config.services import ServiceSettings
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.autoscalers import HPAS, SCALED_OBJECTS, Autoscaler, autoscaler_of
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, is_bound, is_staying, key_of
from gpuplan.integrations.kubernetes.resources import Resource, Right
from gpuplan.model.jobs import GpusByNode

# The pods of one replica that have GPUs and nodes. It is empty until one of them is scheduled.
Replica: TypeAlias = list[Object]


class Service(ABC):
    """A service together with `obj`, the object of the kind's `resource` that has its number of replicas."""

    resource: ClassVar[Resource]

    def __init__(self, settings: ServiceSettings, obj: Object, inventory: Inventory) -> None:
        self.settings, self.obj, self.inventory = settings, obj, inventory
        self.namespace: str = obj["metadata"]["namespace"]
        sized = ((spec, inventory.devices.requests(spec, self.namespace).gpus) for spec in self.pod_specs())
        self._gpu_specs = [(spec, gpus) for spec, gpus in sized if gpus]

    # What each kind must say.

    @abstractmethod
    def owns(self, pod: Object) -> bool: ...

    @abstractmethod
    def replicas(self) -> list[Replica]:
        """Its replicas. Those that a scale-down would remove first come last."""

    @abstractmethod
    def resize_for(self, holding: GpusByNode) -> tuple[list[Replica], int]:
        """The replicas that must go, and how many it is to have in the end, if it is to hold these GPUs."""

    # What a kind may say otherwise.

    @classmethod
    def find(cls, settings: ServiceSettings, inventory: Inventory) -> Self | str:
        obj = inventory.get(cls.resource, settings.deployment or "")
        return cls(settings, obj, inventory) if obj else f"there is no {settings.kind} {settings.deployment}"

    @classmethod
    def reads(cls) -> tuple[Resource, ...]:
        return cls.resource, HPAS, SCALED_OBJECTS

    @classmethod
    def rights(cls) -> tuple[Right, ...]:
        """What scaling it takes."""
        floors = (*HPAS.rights("patch"), *SCALED_OBJECTS.rights("patch"))
        return (*cls.resource.rights("get"), *cls.resource.rights("patch", part="scale"), *floors)

    def pod_specs(self) -> list[Object]:
        """The spec of each pod of one replica."""
        return [self.obj["spec"]["template"]["spec"]]

    def mark_for_deletion(self, api: KubernetesApi, to_go: Sequence[Replica]) -> None:  # noqa: B027
        """Have the next scale-down remove these, if it can choose."""

    @property
    def subject(self) -> Object:
        """The object that its settings name."""
        return self.obj

    @cached_property
    def autoscaler(self) -> Autoscaler | None:
        return autoscaler_of(self.resource.kind, self.obj, self.inventory)

    # What follows from that.

    def __str__(self) -> str:
        return f"{self.settings.kind} {self.settings.deployment}"

    @property
    def gpu_specs(self) -> list[Object]:
        return [spec for spec, _ in self._gpu_specs]

    @property
    def replica_gpus(self) -> int:
        return sum(gpus for _, gpus in self._gpu_specs)

    @property
    def pod_gpus(self) -> int:
        return self._gpu_specs[0][1]

    @property
    def mismatch(self) -> str | None:
        """Why its settings do not describe it."""
        if (gpus := self.replica_gpus) != (stated := self.settings.replica_gpus):
            one = "pod" if len(self.pod_specs()) == 1 else "replica"
            return f"replica_gpus is {stated}, but a {one} of {self.settings.deployment} asks for {gpus}"
        if any(gpus != self.pod_gpus for _, gpus in self._gpu_specs):
            return (
                "the pods of a replica ask for different numbers of GPUs, and must ask for the same or none"
            )
        return None

    @property
    def asked(self) -> int:
        """The replicas asked for. An autoscaler takes a few seconds to act on a new floor."""
        return self.autoscaler.asked if self.autoscaler else int(self.obj["spec"].get("replicas", 1))

    @cached_property
    def pods(self) -> list[Object]:
        """Its pods with GPUs that are neither finished nor terminating."""
        return [pod for pod in self.inventory.gpu_pods if is_staying(pod) and self.owns(pod)]

    @property
    def placed_pods(self) -> list[Object]:
        return list(filter(is_bound, self.pods))

    @cached_property
    def kept(self) -> list[Replica]:
        """The replicas that are asked for, of which no more can be placed than there are GPUs."""
        kept = self.replicas()[: self.asked]
        most = sum(node.gpus for node in self.inventory.nodes.in_pools.values())
        return kept + [[] for _ in range(min(self.asked - len(kept), most))]

    def surplus(self) -> list[Object]:
        """The pods of the replicas beyond those that are asked for, which are about to go."""
        return [pod for replica in self.replicas()[self.asked :] for pod in replica]

    def is_in_pool(self, replica: Replica) -> bool:
        """Whether it runs in the service's pool. One that does not still counts among the replicas."""
        nodes = (self.inventory.nodes.working.get(self.inventory.nodes.of(pod)) for pod in replica)
        return all(node is not None and node.pool == self.settings.pool for node in nodes)

    @property
    def elsewhere(self) -> int:
        """How many of the replicas that are asked for are not in its pool."""
        return sum(not self.is_in_pool(replica) for replica in self.kept)

    def eligible_pools(self) -> set[str]:
        eligible = (self.inventory.nodes.eligible(spec, self.namespace) for spec in self.gpu_specs)
        return {node.pool for nodes in eligible for node in nodes}

    @cached_property
    def open_nodes(self) -> list[str]:
        """The nodes of its pool that would take any of its pods, CPUs, memory and pod affinity aside."""
        nodes, pool = self.inventory.nodes, self.settings.pool
        first, *others = (nodes.eligible(spec, self.namespace) for spec in self.gpu_specs)
        usable = (node for node in first if node.pool == pool and all(node in other for other in others))
        return [node.name for node in usable if node.state == "up" and node.name in nodes.working]

    def scale(self, api: KubernetesApi, replicas: int) -> None:
        if self.autoscaler:
            self.autoscaler.set_floor(api, replicas)
        else:
            api.patch(self.resource, self.obj, {"spec": {"replicas": replicas}}, "scale")
            api.get(self.resource, key_of(self.obj))  # So that the next look has the new number.
