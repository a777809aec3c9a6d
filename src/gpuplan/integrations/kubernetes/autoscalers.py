"""An HPA or a KEDA ScaledObject that owns a Deployment's replicas. gpuplan sets only its floor."""

from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus

from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.objects import Object, annotations, key_of

ORIGINAL_FLOOR = "gpuplan/original-floor"


@dataclass(frozen=True, slots=True)
class _Kind:
    name: str
    resource: str
    floor: str
    ceiling: str
    lowest: int


_HPA = _Kind("HorizontalPodAutoscaler", "horizontalpodautoscalers", "minReplicas", "maxReplicas", 1)
_KEDA = _Kind("ScaledObject", "scaledobjects", "minReplicaCount", "maxReplicaCount", 0)
_KEDA_DEFAULT_CEILING = 100


@dataclass(frozen=True, slots=True)
class Autoscaler:
    """The autoscaler of one Deployment. Its floor is its least number of replicas."""

    kind: _Kind
    obj: Object

    def __str__(self) -> str:
        return f"{self.kind.name} {key_of(self.obj)}"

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


def autoscalers_of(api: KubernetesApi, deployments: Iterable[str]) -> dict[str, Autoscaler]:
    """The autoscaler of each Deployment. A ScaledObject wins over the HPA that KEDA makes of it."""
    found = {}
    for namespace in {key.partition("/")[0] for key in deployments}:
        for kind in (_HPA, _KEDA):  # KEDA would overwrite a change to its HPA.
            for obj in _installed(api, kind, namespace):
                target = obj["spec"]["scaleTargetRef"]
                if target.get("kind", "Deployment") == "Deployment":
                    found[f"{namespace}/{target['name']}"] = Autoscaler(kind, obj)
    return found


def _installed(api: KubernetesApi, kind: _Kind, namespace: str) -> list[Object]:
    try:
        return api.items(kind.resource, namespace)
    except RejectedError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return []
        raise
