"""Dynamic resource allocation: the GPUs that ResourceSlices offer, and those that pods claim.

Of a CEL selector, only comparisons such as `profile == '1g.10gb'` are understood, on `driver`, `type`,
`profile` and `productName`. A job with any other may be pinned to a node that cannot meet it, and is then
withdrawn. A queued job of several pods needs a claim template, and cannot start if they all name one claim.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from http import HTTPStatus
from typing import NamedTuple

from gpuplan.integrations.kubernetes.api import RejectedError
from gpuplan.integrations.kubernetes.objects import (
    Object,
    created,
    is_bound,
    is_finished,
    key_of,
    pod_end,
    status_of,
)
from gpuplan.integrations.kubernetes.resources import PODS, Resource
from gpuplan.model.gpu_units import WHOLE, GpuUnit, unit_in

SLICES = Resource("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
CLASSES = Resource("resource.k8s.io/v1", "DeviceClass", "deviceclasses")
CLAIMS = Resource("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
TEMPLATES = Resource("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")

_COMPARISON = re.compile(r"""\b(driver|type|profile|productName)(?:['"]\])?\s*==\s*['"]([^'"]*)['"]""")


class Device(NamedTuple):
    """A GPU, or a MIG slice of one, that a driver offers."""

    driver: str
    unit: GpuUnit
    gpu_type: str | None


class GpuRequest(NamedTuple):
    """A request for GPUs of a resource or a DRA driver. A `unit` of None is a MIG slice of any profile."""

    resource: str
    gpus: int
    unit: GpuUnit | None = WHOLE
    gpu_type: str | None = None


class ClaimedDevices:
    """Counts the GPUs of dynamic resource allocation. If it may not read them, it sees none."""

    def __init__(self, items: Callable[[Resource], Sequence[Object]]) -> None:
        self._items, self._by_key = items, cache(self._read)
        self.forbidden: set[str] = set()

    def offered(self, machine: str) -> Counter[Device]:
        return self._by_machine.get(machine, Counter())

    def resource_names(self, device: Device) -> set[str]:
        """The extended resources, such as pods' limits name, that a device class meets with this device."""
        classes = self._by_key(CLASSES).values()
        named = ((each["spec"].get("extendedResourceName"), each["metadata"]["name"]) for each in classes)
        asks = ((name, self._gpu_request({"deviceClassName": of})) for name, of in named if name)
        return {name for name, ask in asks if ask and (ask.resource, ask.unit) == device[:2]}

    def of_template(self, pod_spec: Object, namespace: str) -> Iterator[GpuRequest]:
        for entry in pod_spec.get("resourceClaims") or ():
            yield from self._of_entry(entry, namespace)

    def of_pod(self, pod: Object) -> Iterator[GpuRequest]:
        """A claim that several pods share counts for one of them."""
        namespace = pod["metadata"].get("namespace", "")
        statuses = status_of(pod).get("resourceClaimStatuses")
        made = {status["name"]: status.get("resourceClaimName") for status in statuses or ()}
        for entry in pod["spec"].get("resourceClaims") or ():
            if name := entry.get("resourceClaimName"):
                yield from self._of_entry(entry, namespace) if self._is_first(pod, name) else ()
            elif claim := self._by_key(CLAIMS).get(f"{namespace}/{made.get(entry['name'])}"):
                yield from self._of_claim(claim)
            else:  # It is yet to be made, or was deleted as the pod ended.
                yield from self._of_entry(entry, namespace)

    def _read(self, resource: Resource) -> dict[str, Object]:
        try:
            return {key_of(obj): obj for obj in self._items(resource)}
        except RejectedError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self.forbidden.add(resource.plural)
            return {}

    def _of_entry(self, entry: Object, namespace: str) -> Iterator[GpuRequest]:
        if name := entry.get("resourceClaimName"):
            claim = self._by_key(CLAIMS).get(f"{namespace}/{name}")
        else:
            template = self._by_key(TEMPLATES).get(f"{namespace}/{entry.get('resourceClaimTemplateName')}")
            claim = template and template["spec"]
        return self._of_claim(claim) if claim else iter(())

    def _of_claim(self, claim: Object) -> Iterator[GpuRequest]:
        results = status_of(claim).get("allocation", {}).get("devices", {}).get("results", ())
        taken = ((r["driver"], r["pool"], r["device"]) for r in results if not r.get("adminAccess"))
        held = Counter(self._devices[key][1] for key in taken if key in self._devices)
        yield from (GpuRequest(device.driver, gpus, device.unit) for device, gpus in held.items())
        for request in () if held else claim["spec"].get("devices", {}).get("requests", ()):
            choices = request.get("firstAvailable") or [request.get("exactly", {})]
            if ask := next(filter(None, map(self._gpu_request, choices)), None):
                yield ask

    def _gpu_request(self, request: Object) -> GpuRequest | None:
        """None if it is for no GPU, or only to monitor one."""
        name = request.get("deviceClassName", "")
        of_class = self._by_key(CLASSES).get(f"/{name}", {}).get("spec", {})
        selectors = (*of_class.get("selectors", ()), *request.get("selectors", ()))
        texts = (selector.get("cel", {}).get("expression", "") for selector in selectors)
        said = dict(pair for text in texts if "||" not in text for pair in _COMPARISON.findall(text))
        driver = str(said.get("driver", name))
        if not _is_of_gpus(driver, said.get("type")) or request.get("adminAccess"):
            return None
        unit = unit_in(said["profile"]) if "profile" in said else None if said.get("type") == "mig" else WHOLE
        gpus = request.get("count", 1)
        if request.get("allocationMode") == "All":
            offers = (offer.items() for offer in self._by_machine.values())
            gpus = max((n for offer in offers for d, n in offer if d[:2] == (driver, unit)), default=1)
        return GpuRequest(driver, gpus, unit, said.get("productName"))

    def _is_first(self, pod: Object, claim: str) -> bool:
        """Whether no earlier pod has the claim while this one does."""

        def rank(each: Object) -> tuple[bool, float, str]:
            return not is_bound(each), created(each), key_of(each)

        since = created(pod) if is_finished(pod) else math.inf
        others = self._sharers[pod["metadata"].get("namespace", ""), claim]
        return not any(rank(o) < rank(pod) and (not is_finished(o) or pod_end(o) > since) for o in others)

    @cached_property
    def _sharers(self) -> dict[tuple[str, str], list[Object]]:
        sharers = defaultdict(list)
        for pod in self._items(PODS):
            for entry in pod["spec"].get("resourceClaims") or ():
                sharers[pod["metadata"].get("namespace", ""), entry.get("resourceClaimName")].append(pod)
        return sharers

    @cached_property
    def _devices(self) -> dict[tuple[str, str, str], tuple[str, Device]]:
        """Each GPU's machine and kind, by its driver, pool and name. Only a pool's newest slices count."""
        specs = [each["spec"] for each in self._by_key(SLICES).values()]
        specs.sort(key=lambda spec: spec["pool"]["generation"])
        newest = {(spec["driver"], spec["pool"]["name"]): spec["pool"]["generation"] for spec in specs}
        devices = {}
        for spec in specs:
            driver, pool = spec["driver"], spec["pool"]["name"]
            if spec["pool"]["generation"] < newest[driver, pool]:
                continue
            for device in spec.get("devices") or ():
                attributes = device.get("attributes", {}).items()
                said = {name.rpartition("/")[2]: value.get("string") for name, value in attributes}
                machine = spec.get("nodeName") or device.get("nodeName")
                if machine and _is_of_gpus(driver, said.get("type")):
                    kind = Device(driver, unit_in(said.get("profile")), said.get("productName"))
                    devices[driver, pool, device["name"]] = machine, kind
        return devices

    @cached_property
    def _by_machine(self) -> dict[str, Counter[Device]]:
        by_machine = defaultdict[str, Counter[Device]](Counter)
        for machine, device in self._devices.values():
            by_machine[machine][device] += 1
        return by_machine


def _is_of_gpus(driver: str, device_type: str | None) -> bool:
    """A GPU driver is `gpu.` and its maker's domain. A `vfio` device is a GPU that is listed again."""
    return driver.startswith("gpu.") and device_type != "vfio"
