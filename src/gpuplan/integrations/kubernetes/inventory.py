"""The cluster's objects at one moment, and which of them owns which."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.devices import Devices
from gpuplan.integrations.kubernetes.nodes import Nodes
from gpuplan.integrations.kubernetes.objects import (
    Object,
    controller_of,
    gone_by,
    is_bound,
    is_finished,
    is_terminating,
    key_of,
    labels,
    uid_of,
)
from gpuplan.integrations.kubernetes.resources import NODES, PODS, Resource
from gpuplan.model.units import Instant


class Inventory:
    """The cluster's objects. Each resource is read once, when it is first asked for.

    `owners` are the resources through which a pod is traced to its workload, such as Jobs and JobSets.
    """

    def __init__(
        self,
        settings: Settings,
        read: Callable[[Resource], Sequence[Object]],
        owners: Sequence[Resource] = (),
    ) -> None:
        self.settings, self.items, self._owners = settings, cache(read), owners
        self.devices = Devices(settings, self.items)
        self._by_key = cache(lambda resource: {key_of(obj): obj for obj in self.items(resource)})
        self._gpus: dict[int, int] = {}
        self._by_label: dict[str, dict[str | None, list[Object]]] = {}

    @cached_property
    def nodes(self) -> Nodes:
        return Nodes(self.settings, self.items(NODES), self.devices)

    @cached_property
    def gpu_pods(self) -> list[Object]:
        """The unfinished pods with GPUs, wherever they are."""
        return [pod for pod in self.items(PODS) if not is_finished(pod) and self.gpus_of(pod)]

    def gpus_of(self, pod: Object) -> int:
        if id(pod) not in self._gpus:
            self._gpus[id(pod)] = self.devices.of_pod(pod).gpus
        return self._gpus[id(pod)]

    def get(self, resource: Resource, key: str) -> Object | None:
        return self._by_key(resource).get(key)

    def owner(self, reference: Object) -> Object | None:
        """The object that an owner reference names, if it is a pod or of one of the `owners`."""
        return found[1] if (found := self.by_uid.get(reference.get("uid", ""))) else None

    def labelled(self, key: str, value: str) -> list[Object]:
        """The pods with that label."""
        if key not in self._by_label:
            self._by_label[key] = defaultdict(list)
            for pod in self.items(PODS):
                self._by_label[key][labels(pod).get(key)].append(pod)
        return self._by_label[key].get(value, [])

    def owned_by(self, uid: str) -> list[tuple[Resource, Object]]:
        """The pods and the `owners` that the object controls, directly or through others."""
        found, seen = list(self._children.get(uid, ())), {uid}
        for _, child in found:  # The list grows. Users write the references, so they may form a ring.
            if (child_uid := uid_of(child)) not in seen:
                seen.add(child_uid)
                found += self._children.get(child_uid, ())
        return [(resource, child) for resource, child in found if uid_of(child) != uid]

    def free_by(self, nodes: Iterable[str]) -> Instant:
        """When the grace periods of the terminating pods on these nodes end, or 0 if there are none."""
        return max((self._free_by.get(node, 0) for node in nodes), default=0.0)

    @cached_property
    def _free_by(self) -> dict[str, Instant]:
        leaving = sorted((pod for pod in self.gpu_pods if is_terminating(pod) and is_bound(pod)), key=gone_by)
        return {self.nodes.of(pod): gone_by(pod) for pod in leaving}

    @cached_property
    def by_uid(self) -> dict[str, tuple[Resource, Object]]:
        """The `owners` and the pods. Pods are read last, so that none is older than what its owner wants."""
        return {uid_of(obj): (of, obj) for of in (*self._owners, PODS) for obj in self.items(of)}

    @cached_property
    def _children(self) -> dict[str, list[tuple[Resource, Object]]]:
        children = defaultdict(list)
        for resource, obj in self.by_uid.values():
            if uid := controller_of(obj).get("uid"):
                children[uid].append((resource, obj))
        return children
