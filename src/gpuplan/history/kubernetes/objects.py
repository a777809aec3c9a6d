"""What any object says of itself, and what a pod asks of its node."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeAlias

from kubernetes.utils import parse_quantity

from gpuplan.domain.units import Instant

Object: TypeAlias = dict[str, Any]

GPU = "nvidia.com/gpu"
GPU_TYPE = "nvidia.com/gpu.product"
GIB = 2**30


@dataclass(frozen=True, slots=True)
class Resources:
    gpus: int
    cpus: float
    memory_gb: float


def key_of(thing: Object) -> str:
    return f"{thing['metadata']['namespace']}/{thing['metadata']['name']}"


def labels(thing: Object) -> dict[str, str]:
    return thing["metadata"].get("labels") or {}


def annotations(thing: Object) -> dict[str, str]:
    return thing["metadata"].get("annotations") or {}


def controller_of(thing: Object) -> Object:
    """Empty if nothing controls it."""
    return next((o for o in thing["metadata"].get("ownerReferences", ()) if o.get("controller")), {})


def condition(thing: Object, kind: str) -> Object | None:
    """None unless it holds."""
    conditions = thing.get("status", {}).get("conditions", ())
    return next((c for c in conditions if c["type"] == kind and c["status"] == "True"), None)


def instant(text: str) -> Instant:
    return datetime.fromisoformat(text).timestamp()


def created(thing: Object) -> Instant:
    return instant(thing["metadata"]["creationTimestamp"])


def allocatable(node: Object) -> Resources:
    offered = node.get("status", {}).get("allocatable", {})
    gpus, cpus, memory = (_quantity(offered.get(name, "0")) for name in (GPU, "cpu", "memory"))
    return Resources(int(gpus), cpus, memory / GIB)


def requests(pod_spec: Object) -> Resources:
    gpus, cpus, memory = (_requested(pod_spec, name) for name in (GPU, "cpu", "memory"))
    return Resources(int(gpus), cpus, memory / GIB)


def _requested(spec: Object, resource: str) -> float:
    """As the scheduler counts: sidecars run throughout, and the other init containers one at a time."""
    sidecars = peak = 0.0
    for container in spec.get("initContainers", ()):
        asked = _asked([container], resource)
        peak = max(peak, sidecars + asked)
        sidecars += asked if container.get("restartPolicy") == "Always" else 0
    for_the_whole_pod = _asked([spec], resource)
    total = max(peak, sidecars + _asked(spec["containers"], resource), for_the_whole_pod)
    return total + _quantity(spec.get("overhead", {}).get(resource, "0"))


def _asked(containers: Iterable[Object], resource: str) -> float:
    """A limit with no request is the request."""
    stated = (container.get("resources", {}) for container in containers)
    return sum(_quantity((r.get("limits", {}) | r.get("requests", {})).get(resource, "0")) for r in stated)


@lru_cache(maxsize=4096)
def _quantity(text: str) -> float:
    return float(parse_quantity(text))
