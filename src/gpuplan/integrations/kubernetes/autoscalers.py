"""An HPA or a KEDA ScaledObject that owns a service's replicas. gpuplan sets only its floor."""

from typing import ClassVar

from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object, annotations, key_of
from gpuplan.integrations.kubernetes.resources import Resource

HPAS = Resource("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")
SCALED_OBJECTS = Resource("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")
ORIGINAL_FLOOR = "gpuplan/original-floor"
"""An annotation with the minimum that an autoscaler had before gpuplan first changed it."""


class Autoscaler:
    """An HPA. gpuplan sets only its floor, `minReplicas`, so it may run more replicas, and none is moved.

    GPUs are lent only once the autoscaler has given them up, which by default takes five minutes. Until then,
    a job that needs them is refused and tried again.
    """

    # These are the HPA's. Another kind has its own keys, which lie at `path` inside its spec.
    resource: ClassVar[Resource] = HPAS
    floor_key: ClassVar[str] = "minReplicas"
    ceiling_key: ClassVar[str] = "maxReplicas"
    path: ClassVar[tuple[str, ...]] = ()
    default_floor: ClassVar[int] = 1
    default_ceiling: ClassVar[int] = 2**31 - 1

    def __init__(self, obj: Object, replicas: int) -> None:
        """`obj` is the autoscaler of a service that has `replicas` now."""
        self.obj, self.replicas, self.spec = obj, replicas, obj["spec"]
        for key in self.path:
            self.spec = self.spec[key]

    def __str__(self) -> str:
        return f"{self.resource.kind} {key_of(self.obj)}"

    @property
    def floor(self) -> int:
        return int(self.spec.get(self.floor_key, self.default_floor))

    @property
    def lowest(self) -> int:
        """The lowest floor that it accepts."""
        return self.default_floor

    @property
    def ceiling(self) -> int:
        return int(self.spec.get(self.ceiling_key) or self.default_ceiling)

    @property
    def original(self) -> int | None:
        """Its floor before gpuplan first changed it."""
        noted = annotations(self.obj).get(ORIGINAL_FLOOR, "")
        return int(noted) if noted.isdecimal() else None

    @property
    def is_exact(self) -> bool:
        """Whether the service has just as many replicas as the floor says."""
        return False

    @property
    def is_asleep(self) -> bool:
        """Whether it ignores its floor for now, as an HPA does once its target is scaled to zero."""
        return not self.replicas and self.floor > 0

    @property
    def may_grow(self) -> bool:
        return not self.is_asleep

    @property
    def may_shrink(self) -> bool:
        """A service that cannot grow lends nothing, since it could not take that back."""
        return self.may_grow

    @property
    def asked(self) -> int:
        """The replicas that the service will have once the autoscaler has acted on its floor."""
        if self.is_exact:
            return self.floor
        return max(self.replicas, self.floor) if self.may_grow else self.replicas

    @property
    def limited_by(self) -> str:
        """What most limits the service's size, as a clause."""
        if self.is_asleep:
            return f"{self} leaves it idle, at {self.replicas} replicas"
        return f"{self} allows {self.ceiling} replicas"

    def set_floor(self, api: KubernetesApi, replicas: int) -> None:
        floor = min(max(replicas, self.lowest), self.ceiling)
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
        spec: Object = {self.floor_key: floor}
        for key in reversed(self.path):
            spec = {key: spec}
        change = {"metadata": {"annotations": {ORIGINAL_FLOOR: original}}, "spec": spec}
        api.patch(self.resource, self.obj, change)


class ScaledObject(Autoscaler):
    """KEDA's autoscaler. gpuplan sets only `minReplicaCount`, which it keeps above any `idleReplicaCount`.

    While KEDA leaves the service idle, or it has the annotation `autoscaling.keda.sh/paused`,
    `paused-replicas` or `paused-scale-out`, gpuplan does not scale it and lends none of its GPUs. With
    `paused-scale-in`, gpuplan may grow it, but lends nothing more.
    """

    resource, floor_key, ceiling_key = SCALED_OBJECTS, "minReplicaCount", "maxReplicaCount"
    default_floor, default_ceiling = 0, 100

    @property
    def lowest(self) -> int:
        """KEDA refuses a floor that is not above `idleReplicaCount`."""
        return int(self.spec.get("idleReplicaCount", -1)) + 1

    @property
    def is_asleep(self) -> bool:
        return self.replicas < self.lowest

    @property
    def may_grow(self) -> bool:
        return super().may_grow and self._pause in (None, "paused-scale-in")

    @property
    def may_shrink(self) -> bool:
        return super().may_shrink and self._pause is None

    @property
    def limited_by(self) -> str:
        return (
            f"{self} has the annotation autoscaling.keda.sh/{self._pause}"
            if self._pause
            else super().limited_by
        )

    @property
    def _pause(self) -> str | None:
        """The strictest of its pauses. `paused-replicas` is a number, and the others are true or false."""
        for name in ("paused-replicas", "paused", "paused-scale-out", "paused-scale-in"):
            value = annotations(self.obj).get(f"autoscaling.keda.sh/{name}")
            if value is not None and (name == "paused-replicas" or value.lower() not in ("false", "f", "0")):
                return name
        return None


def autoscaler_of(kind: str, scaled: Object, inventory: Inventory) -> Autoscaler | None:
    """A ScaledObject wins over the HPA that KEDA makes of it, since KEDA would overwrite a change to that."""
    for scaler in (ScaledObject, Autoscaler):
        for obj in inventory.items(scaler.resource):
            target = obj["spec"]["scaleTargetRef"]
            key = f"{obj['metadata']['namespace']}/{target['name']}"
            if target.get("kind", "Deployment") == kind and key == key_of(scaled):
                return scaler(obj, int(scaled["spec"].get("replicas", 1)))
    return None
