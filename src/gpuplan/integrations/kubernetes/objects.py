"""Reading the JSON of Kubernetes objects: their metadata and conditions, and the state of a pod."""

from datetime import UTC, datetime
from typing import Any, TypeAlias

from gpuplan.model.units import Instant

Object: TypeAlias = dict[str, Any]

GATE = "gpuplan/placement"
"""The scheduling gate that holds a pod until gpuplan has pinned it to its planned node."""
# What reading an object of an unforeseen shape raises. One such object must not hide the others.
UNREADABLE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def key_of(obj: Object) -> str:
    """`namespace/name`. For an object of the whole cluster, such as a node, the namespace is empty."""
    return f"{obj['metadata'].get('namespace', '')}/{obj['metadata']['name']}"


def uid_of(obj: Object) -> str:
    return str(obj["metadata"].get("uid", ""))


def labels(obj: Object) -> dict[str, str]:
    return obj.get("metadata", {}).get("labels") or {}


def annotations(obj: Object) -> dict[str, str]:
    return obj.get("metadata", {}).get("annotations") or {}


def set_annotation(obj: Object, key: str, value: str | None) -> None:
    """With None, remove it."""
    if value is not None:
        obj["metadata"]["annotations"] = annotations(obj) | {key: value}
    else:
        annotations(obj).pop(key, None)


def controller_of(obj: Object) -> Object:
    """The owner reference of the object's controller, which is empty if it has none."""
    return next((o for o in obj["metadata"].get("ownerReferences", ()) if o.get("controller")), {})


def status_of(obj: Object) -> Object:
    return obj.get("status") or {}


def condition(obj: Object, kind: str, status: str = "True") -> Object | None:
    """The condition of this type if it has that status, or else None."""
    conditions = status_of(obj).get("conditions") or ()
    return next((c for c in conditions if c["type"] == kind and c["status"] == status), None)


def instant(text: str) -> Instant:
    return datetime.fromisoformat(text).timestamp()


def timestamp(time: Instant) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def created(obj: Object) -> Instant:
    return instant(obj["metadata"]["creationTimestamp"])


def is_terminating(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def gone_by(pod: Object) -> Instant:
    """When a terminating pod's grace period ends."""
    return instant(pod["metadata"]["deletionTimestamp"])


def priority_of(pod: Object) -> int:
    return int(pod["spec"].get("priority", 0))


def is_bound(pod: Object) -> bool:
    return bool(pod["spec"].get("nodeName"))


def is_finished(pod: Object) -> bool:
    return status_of(pod).get("phase") in ("Succeeded", "Failed")


def is_staying(pod: Object) -> bool:
    return not (is_finished(pod) or is_terminating(pod))


def is_working(pod: Object) -> bool:
    """Whether the pod runs. An init container counts: it may fetch data for a long time."""
    states = (container.get("state", {}) for container in status_of(pod).get("initContainerStatuses", ()))
    return status_of(pod).get("phase") == "Running" or any("running" in state for state in states)


def pod_start(pod: Object) -> Instant:
    """When it took its GPUs."""
    scheduled = condition(pod, "PodScheduled") or {}
    time = scheduled.get("lastTransitionTime") or status_of(pod).get("startTime")
    return instant(time) if time else created(pod)


def pod_end(pod: Object) -> Instant:
    """When a finished pod gave its GPUs up. One that was lost with its node has only its conditions."""
    states = (container.get("state", {}) for container in status_of(pod).get("containerStatuses", ()))
    times = [state.get("terminated", {}).get("finishedAt") for state in states]
    changes = [each.get("lastTransitionTime") for each in status_of(pod).get("conditions", ())]
    return max([pod_start(pod), *map(instant, filter(None, times if any(times) else changes))])


def is_gated(pod_spec: Object) -> bool:
    return any(gate["name"] == GATE for gate in pod_spec.get("schedulingGates") or ())


def set_gate(pod_spec: Object, gated: bool) -> None:
    """Add or remove gpuplan's scheduling gate, and keep any other."""
    if gated != is_gated(pod_spec):
        others = [gate for gate in pod_spec.pop("schedulingGates", None) or () if gate["name"] != GATE]
        if gates := [*others, {"name": GATE}] if gated else others:
            pod_spec["schedulingGates"] = gates


def deployment_of(pod: Object) -> str | None:
    owner, suffix = controller_of(pod), f"-{labels(pod).get('pod-template-hash')}"
    if owner.get("kind") != "ReplicaSet" or not owner["name"].endswith(suffix):
        return None
    return f"{pod['metadata']['namespace']}/{owner['name'].removesuffix(suffix)}"
