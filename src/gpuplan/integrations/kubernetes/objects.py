"""Reading the JSON of Kubernetes objects: their metadata, their conditions and their resources."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeAlias

from gpuplan.model.units import Instant

Object: TypeAlias = dict[str, Any]

GPU = "nvidia.com/gpu"
GPU_TYPE = "nvidia.com/gpu.product"
GIB = 2**30

HOSTNAME = "kubernetes.io/hostname"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"

# The API server accepts a quantity such as 1e400, which no float holds.
LARGEST_QUANTITY, LARGEST_GPU_REQUEST = 1e18, 10**9
# What reading an object of an unforeseen shape raises. One such object must not hide the others.
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True, slots=True)
class Resources:
    """What a node offers, or a pod requests."""

    gpus: int
    cpus: float
    memory_gb: float


def key_of(obj: Object) -> str:
    return f"{obj['metadata']['namespace']}/{obj['metadata']['name']}"


def labels(obj: Object) -> dict[str, str]:
    return obj["metadata"].get("labels") or {}


def annotations(obj: Object) -> dict[str, str]:
    return obj["metadata"].get("annotations") or {}


def controller_of(obj: Object) -> Object:
    """The owner reference of the object's controller, which is empty if it has none."""
    return next((o for o in obj["metadata"].get("ownerReferences", ()) if o.get("controller")), {})


def condition(obj: Object, kind: str) -> Object | None:
    """The condition of this type if it is true, or else None."""
    conditions = obj.get("status", {}).get("conditions", ())
    return next((c for c in conditions if c["type"] == kind and c["status"] == "True"), None)


def instant(text: str) -> Instant:
    return datetime.fromisoformat(text).timestamp()


def created(obj: Object) -> Instant:
    return instant(obj["metadata"]["creationTimestamp"])


def allocatable(node: Object) -> Resources:
    offered = node.get("status", {}).get("allocatable", {})
    gpus, cpus, memory = (_quantity(offered.get(name, "0")) for name in (GPU, "cpu", "memory"))
    return Resources(int(gpus), cpus, memory / GIB)


def requests(pod_spec: Object) -> Resources:
    """What a pod requests in all."""
    gpus, cpus, memory = (_requested(pod_spec, name) for name in (GPU, "cpu", "memory"))
    return Resources(min(int(gpus), LARGEST_GPU_REQUEST), cpus, memory / GIB)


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
    from kubernetes.utils import parse_quantity  # The client takes a second to load.

    return min(float(parse_quantity(text)), LARGEST_QUANTITY)


def node_of(pod: Object) -> str:
    """The pod's node, which is empty until it is scheduled."""
    return str(pod["spec"].get("nodeName", ""))


def is_terminating(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def deployment_of(pod: Object) -> str | None:
    owner, suffix = controller_of(pod), f"-{labels(pod).get('pod-template-hash')}"
    if owner.get("kind") != "ReplicaSet" or not owner["name"].endswith(suffix):
        return None
    return f"{pod['metadata']['namespace']}/{owner['name'].removesuffix(suffix)}"
