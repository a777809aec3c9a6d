"""Pods' priorities, which decide whom the scheduler preempts."""

from collections.abc import Iterable
from functools import cached_property

from gpuplan.integrations.kubernetes.api import RejectedError
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import Object
from gpuplan.integrations.kubernetes.resources import PODS, Resource
from gpuplan.integrations.kubernetes.workloads.interface import Workload

CLASSES = Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")

SERVING, JOB = "gpuplan-serving", "gpuplan-job"
_SHIPPED = {SERVING: {"value": 20000}, JOB: {"value": 10000}}
# Below any pod's priority.
PREEMPTS_NOTHING = -(2**31) - 1


class Priorities:
    """The priorities of pods, and of the pods that templates will make."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory

    def of(self, pod_spec: Object) -> int:
        return int(self._class_of(pod_spec).get("value", 0))

    def preempts_below(self, pod_specs: Iterable[Object]) -> int:
        """The priority below which every one of these pods can preempt another."""
        classes = map(self._class_of, pod_specs)
        never = (
            PREEMPTS_NOTHING if c.get("preemptionPolicy") == "Never" else c.get("value", 0) for c in classes
        )
        return min(never, default=0)

    def of_workload(self, workload: Workload) -> int:
        return self.preempts_below(each.spec for each, _ in workload.gpu_sets)

    @cached_property
    def listed_classes(self) -> dict[str, Object] | None:
        """The classes by name, with the default one also under "". It is None if they may not be listed."""
        try:
            classes = self._inventory.items(CLASSES)
        except RejectedError:
            return None
        default = min((c for c in classes if c.get("globalDefault")), key=lambda c: c["value"], default={})
        return {c["metadata"]["name"]: c for c in classes} | {"": default}

    def _class_of(self, pod_spec: Object) -> Object:
        """The API server writes a pod's class into the pod, but not into a template."""
        if "priority" in pod_spec:
            return {"value": pod_spec["priority"], "preemptionPolicy": pod_spec.get("preemptionPolicy")}
        return self._classes.get(pod_spec.get("priorityClassName", ""), {})

    @cached_property
    def _classes(self) -> dict[str, Object]:
        if self.listed_classes is not None:
            return self.listed_classes
        specs = (pod["spec"] for pod in self._inventory.items(PODS) if "priority" in pod["spec"])
        return _SHIPPED | {spec.get("priorityClassName", ""): self._class_of(spec) for spec in specs}
