"""What a node offers and what a pod requests: GPUs of each unit, CPUs and memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from gpuplan.config.connections import KubernetesSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes import dra
from gpuplan.integrations.kubernetes.dra import ClaimedDevices, GpuRequest
from gpuplan.integrations.kubernetes.objects import Object, labels, status_of
from gpuplan.integrations.kubernetes.resources import Resource
from gpuplan.model.gpu_units import GpuUnit, unit_in

# What is read to count GPUs, besides nodes and pods. gpuplan does without any that it may not read.
READS: tuple[Resource, ...] = (dra.SLICES, dra.CLASSES, dra.CLAIMS, dra.TEMPLATES)
GKE_PROFILE, GKE_WAYS = (
    "cloud.google.com/gke-gpu-partition-size",
    "cloud.google.com/gke-max-shared-clients-per-gpu",
)
GIB = 2**30
# The API server accepts a quantity such as 1e400, which no float holds.
LARGEST_QUANTITY, LARGEST_GPU_REQUEST = 1e18, 10**9


@dataclass(frozen=True, slots=True)
class PodRequests:
    """What a pod requests."""

    gpus: int
    cpus: float
    memory_gb: float


class Offer(NamedTuple):
    """A machine's GPUs of one unit. `resources` are the resources and DRA drivers by which pods get them."""

    unit: GpuUnit
    gpus: int
    gpu_type: str | None
    resources: tuple[str, ...]

    def meets(self, ask: GpuRequest) -> bool:
        """Whether these are the GPUs asked for. With a DRA driver, their unit and type must match too."""
        if "/" in ask.resource or ask.resource not in self.resources:
            return ask.resource in self.resources
        is_of_unit = self.unit == ask.unit if ask.unit else bool(self.unit.profile)
        return is_of_unit and (not ask.gpu_type or _words(ask.gpu_type) == _words(self.gpu_type or ""))


def gpu_resources(settings: Settings) -> tuple[str, ...]:
    """The resources that are configured as GPUs, the default first."""
    own = (pool.gpu_resource or "" for pool in settings.pools)
    names = (settings.kubernetes or KubernetesSettings()).gpu_resource, *(name for name in own if "/" in name)
    return tuple(dict.fromkeys(names))


def plain_resource(name: str) -> str:
    """The resource for whole GPUs that goes with a resource of slices, or with a DRA driver."""
    if "/" not in name:
        return f"{name.removeprefix('gpu.')}/gpu"
    domain, _, rest = name.removesuffix(".shared").partition("/")
    return f"{domain}/{'gpu' if rest.startswith('mig-') else rest}"


def gpu_type_in(node_labels: dict[str, str], resource: str) -> str | None:
    """A node's GPU type, from a label such as `nvidia.com/gpu.product` or `amd.com/gpu.product-name`."""
    plain = plain_resource(resource)
    return node_labels.get(f"{plain}.product") or node_labels.get(f"{plain}.product-name")


class Devices:
    """Counts the GPUs of nodes and pods: the configured resources, slices of those, and claimed devices."""

    def __init__(self, settings: Settings, items: Callable[[Resource], Sequence[Object]]) -> None:
        self.items, self.claims = items, ClaimedDevices(items)
        self.resources = gpu_resources(settings)
        self._plain = set(map(plain_resource, self.resources))

    def offers(self, node: Object) -> list[Offer]:
        """A node's GPUs, whole ones first. Those that a device plugin and a DRA driver share count once."""
        offers: dict[GpuUnit, Offer] = {}
        for name, amount in status_of(node).get("allocatable", {}).items():
            if self._is_gpu(name) and (gpus := min(int(_quantity(amount)), LARGEST_GPU_REQUEST)):
                offer = _offer(name, gpus, labels(node))
                offers[offer.unit] = max(offer, offers.get(offer.unit, offer), key=lambda each: each.gpus)
        for device, gpus in self.claims.offered(node["metadata"]["name"]).items():
            names = device.driver, *sorted(self.claims.resource_names(device))
            known = offers.get(device.unit, Offer(device.unit, 0, device.gpu_type, ()))
            total = known.gpus + gpus if device.driver in known.resources else max(known.gpus, gpus)
            offers[device.unit] = known._replace(gpus=total, resources=(*known.resources, *names))
        return sorted(offers.values(), key=lambda offer: offer.unit)

    def gpu_request_of_template(self, pod_spec: Object, namespace: str) -> GpuRequest | None:
        """The GPUs that each pod of a template asks for."""
        return self._largest(pod_spec, self.claims.of_template(pod_spec, namespace))

    def gpu_request_of_pod(self, pod: Object) -> GpuRequest | None:
        return self._largest(pod["spec"], self.claims.of_pod(pod))

    def requests(self, pod_spec: Object, namespace: str) -> PodRequests:
        """What each pod of a template requests in all."""
        return _amounts(pod_spec, self.gpu_request_of_template(pod_spec, namespace))

    def of_pod(self, pod: Object) -> PodRequests:
        """What a pod holds, or will hold once it has a node."""
        return _amounts(pod["spec"], self.gpu_request_of_pod(pod))

    def _is_gpu(self, resource: str) -> bool:
        return "/" in resource and plain_resource(resource) in self._plain

    def _largest(self, pod_spec: Object, claimed: Iterable[GpuRequest]) -> GpuRequest | None:
        """A pod's request for the unit that it has most of. Others do not count: a pod has one node."""
        containers = *pod_spec.get("initContainers", ()), *pod_spec["containers"]
        stated = (container.get("resources", {}) for container in containers)
        names = {name for each in stated for part in ("limits", "requests") for name in each.get(part, ())}
        totals = {
            GpuRequest(name, 0, unit_in(name)): int(_requested(pod_spec, name))
            for name in sorted(filter(self._is_gpu, names))
        }
        for ask in claimed:
            kind = ask._replace(gpus=0)
            totals[kind] = totals.get(kind, 0) + ask.gpus
        most = max(totals, key=totals.__getitem__, default=None)
        return most._replace(gpus=min(totals[most], LARGEST_GPU_REQUEST)) if most and totals[most] else None


def cpus_and_memory_gb(node: Object) -> tuple[float, float]:
    offered = status_of(node).get("allocatable", {})
    return _quantity(offered.get("cpu", "0")), _quantity(offered.get("memory", "0")) / GIB


def _offer(resource: str, gpus: int, node_labels: dict[str, str]) -> Offer:
    """What a resource offers. Under MIG's `single` strategy or time-slicing, labels may tell the unit."""
    named, prefix = unit_in(resource), resource.removesuffix(".shared")
    gpu_type = gpu_type_in(node_labels, resource)
    replicas = node_labels.get(f"{prefix}.replicas") or node_labels.get(GKE_WAYS, "")
    ways = int(replicas) if replicas.isdecimal() and 1 < int(replicas) < 10**6 else 0
    if named.profile:
        gpu_type = node_labels.get(f"{prefix}.product") or gpu_type
    typed = unit_in(gpu_type)
    is_shared = named.sharing or ways or (typed.sharing and typed.profile == (named.profile or typed.profile))
    profile = named.profile or typed.profile or unit_in(node_labels.get(GKE_PROFILE)).profile
    return Offer(GpuUnit(profile, "shared" if is_shared else "", ways), gpus, gpu_type, (resource,))


def _words(gpu_type: str) -> list[str]:
    """A label has dashes where a driver has spaces."""
    return gpu_type.lower().replace("-", " ").split()


def _amounts(pod_spec: Object, ask: GpuRequest | None) -> PodRequests:
    return PodRequests(
        ask.gpus if ask else 0, _requested(pod_spec, "cpu"), _requested(pod_spec, "memory") / GIB
    )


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
