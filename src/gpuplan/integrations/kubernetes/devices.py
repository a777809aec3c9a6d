"""What a node offers and what a pod requests: GPUs, CPUs and memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.objects import Object, status_of
from gpuplan.integrations.kubernetes.resources import Resource

GPU = "nvidia.com/gpu"
GPU_TYPE = "nvidia.com/gpu.product"
# What is read to count GPUs, besides nodes and pods.
READS: tuple[Resource, ...] = ()
GIB = 2**30
# The API server accepts a quantity such as 1e400, which no float holds.
LARGEST_QUANTITY, LARGEST_GPU_REQUEST = 1e18, 10**9


@dataclass(frozen=True, slots=True)
class Amounts:
    """What a node offers, or a pod requests."""

    gpus: int
    cpus: float
    memory_gb: float


class Devices:
    """Counts the GPUs of nodes and pods."""

    def __init__(self, settings: Settings | None, items: Callable[[Resource], Sequence[Object]]) -> None:
        self._settings, self._items = settings, items

    def offered(self, node: Object) -> Amounts:
        offered = status_of(node).get("allocatable", {})
        gpus, cpus, memory = (_quantity(offered.get(name, "0")) for name in (GPU, "cpu", "memory"))
        return Amounts(int(gpus), cpus, memory / GIB)

    def requests(self, pod_spec: Object, namespace: str) -> Amounts:
        """What each pod of a template requests in all."""
        gpus, cpus, memory = (_requested(pod_spec, name) for name in (GPU, "cpu", "memory"))
        return Amounts(min(int(gpus), LARGEST_GPU_REQUEST), cpus, memory / GIB)

    def of_pod(self, pod: Object) -> Amounts:
        """What a pod holds, or will hold once it has a node."""
        return self.requests(pod["spec"], pod["metadata"].get("namespace", ""))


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
