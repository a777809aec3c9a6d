"""Where a pod is in its life."""

from gpuplan.history.kubernetes.objects import Object, controller_of, labels

GATE = "gpuplan/placement"
HOSTNAME = "kubernetes.io/hostname"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def node_of(pod: Object) -> str:
    """Empty until it is scheduled."""
    return str(pod["spec"].get("nodeName", ""))


def is_leaving(thing: Object) -> bool:
    return "deletionTimestamp" in thing["metadata"]


def is_finished(pod: Object) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_working(pod: Object) -> bool:
    """An init container counts: it may fetch data for a long time."""
    states = (container.get("state", {}) for container in pod["status"].get("initContainerStatuses", ()))
    return pod["status"].get("phase") == "Running" or any("running" in state for state in states)


def is_gated(pod_spec: Object) -> bool:
    return any(gate["name"] == GATE for gate in pod_spec.get("schedulingGates", ()))


def gates(pod_spec: Object, gated: bool) -> Object:
    """The change that adds or removes gpuplan's gate, and keeps any other."""
    others = [gate for gate in pod_spec.get("schedulingGates", ()) if gate["name"] != GATE]
    return {"schedulingGates": [*others, {"name": GATE}] if gated else others or None}


def deployment_of(pod: Object) -> str | None:
    owner, suffix = controller_of(pod), f"-{labels(pod).get('pod-template-hash')}"
    if owner.get("kind") != "ReplicaSet" or not owner["name"].endswith(suffix):
        return None
    return f"{pod['metadata']['namespace']}/{owner['name'].removesuffix(suffix)}"


def waiting_reasons(pod: Object) -> list[str]:
    status = pod["status"]
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    reasons = [container.get("state", {}).get("waiting", {}).get("reason") for container in containers]
    reasons += [c.get("message") for c in status.get("conditions", ()) if c.get("reason") == "Unschedulable"]
    return list(filter(None, reasons))
