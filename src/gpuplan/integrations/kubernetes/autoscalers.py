"""An HPA or a KEDA ScaledObject that owns a Deployment's replicas. gpuplan sets only its floor."""

from dataclasses import dataclass

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, annotations, key_of
from gpuplan.integrations.kubernetes.resources import Resource

HPAS = Resource("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
SCALED_OBJECTS = Resource("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")
ORIGINAL_FLOOR = "gpuplan/original-floor"


@dataclass(frozen=True, slots=True)
class _Kind:
    resource: Resource
    floor: str
    ceiling: str
    lowest: int


_HPA = _Kind(HPAS, "minReplicas", "maxReplicas", 1)
_KEDA = _Kind(SCALED_OBJECTS, "minReplicaCount", "maxReplicaCount", 0)
_KEDA_DEFAULT_CEILING = 100


@dataclass(frozen=True, slots=True)
class Autoscaler:
    """The autoscaler of one Deployment. Its floor is its least number of replicas."""

    kind: _Kind
    obj: Object

    def __str__(self) -> str:
        return f"{self.kind.resource.kind} {key_of(self.obj)}"

    @property
    def floor(self) -> int:
        return int(self.obj["spec"].get(self.kind.floor, self.kind.lowest))

    @property
    def ceiling(self) -> int:
        return int(self.obj["spec"].get(self.kind.ceiling, _KEDA_DEFAULT_CEILING))

    @property
    def original(self) -> int | None:
        """Its floor before gpuplan first changed it."""
        noted = annotations(self.obj).get(ORIGINAL_FLOOR, "")
        return int(noted) if noted.isdecimal() else None

    def set_floor(self, api: KubernetesApi, replicas: int) -> None:
        floor = min(max(replicas, self.kind.lowest), self.ceiling)
        if floor != self.floor:
            self._write(api, floor, str(self.floor if self.original is None else self.original))

    def restore(self, api: KubernetesApi, peak: int) -> int | None:
        """The new floor, or None if there was nothing to undo."""
        floor = min(max(self.floor if self.original is None else self.original, peak), self.ceiling)
        if floor == self.floor and self.original is None:
            return None
        self._write(api, floor, None)
        return floor

    def _write(self, api: KubernetesApi, floor: int, original: str | None) -> None:
        change = {"metadata": {"annotations": {ORIGINAL_FLOOR: original}}, "spec": {self.kind.floor: floor}}
        api.patch(self.kind.resource, self.obj, change)


def autoscaler_of(deployment: Object, inventory: Inventory) -> Autoscaler | None:
    """A ScaledObject wins over the HPA that KEDA makes of it, since KEDA would overwrite a change to that."""
    for kind in (_KEDA, _HPA):
        for obj in inventory.items(kind.resource):
            target = obj["spec"]["scaleTargetRef"]
            key = f"{obj['metadata']['namespace']}/{target['name']}"
            if target.get("kind", "Deployment") == "Deployment" and key == key_of(deployment):
                return Autoscaler(kind, obj)
    return None
