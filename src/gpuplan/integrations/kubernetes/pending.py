"""The pods that Kubernetes will start without gpuplan, as soon as they find GPUs."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuplan.integrations.kubernetes.devices import PodRequests
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    condition,
    created,
    is_bound,
    is_finished,
    is_terminating,
    key_of,
    priority_of,
    status_of,
    uid_of,
)
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.model.cluster import Node
from gpuplan.model.snapshot import PendingPod

# A snapshot is stored at each cycle. This many of the first in line are enough to contest every node.
MOST_PENDING = 200
# The scheduler's words for a lack of devices, and for the obstacles that gpuplan cannot judge.
_LACKS_DEVICES = re.compile(r"Insufficient \S+/|cannot allocate all claims")
_OTHER_OBSTACLE = re.compile(r"pod (anti-)?affinity|pods anti-affinity|topology spread|volume|free ports")


def pending_pods(
    inventory: Inventory, pods: Sequence[Object], owners: Mapping[str, str], free: Mapping[str, int]
) -> Iterator[PendingPod]:
    """Those of `pods` that wait only for room, in the scheduler's order. `owners` are by a pod's uid.

    The first in line are bound for the `free` GPUs.
    """
    waiting = sorted(filter(_waits_for_room, pods), key=lambda pod: (-priority_of(pod), created(pod)))
    if not waiting:
        return
    nodes, devices, left = inventory.nodes, inventory.devices, Counter(free)
    bound = [pod for pod in inventory.items(PODS) if is_bound(pod) and not is_finished(pod)]
    now = {node.name: node for node in nodes.left_beside(bound)}
    at_best = nodes.left_beside([pod for pod in bound if not inventory.gpus_of(pod)])
    for pod in waiting[:MOST_PENDING]:
        try:
            asked, spec = devices.of_pod(pod), pod["spec"]
            eligible = {node.name for node in nodes.eligible(spec, pod["metadata"]["namespace"])}
        except UNREADABLE:
            continue
        usable = [node.name for node in at_best if node.name in eligible and _holds(node, asked)]
        roomy = [name for name in usable if left[name] >= asked.gpus and _holds(now[name], asked)]
        nominated = status_of(pod).get("nominatedNodeName")
        if node := max(
            roomy if _is_predictable(pod) else (), key=lambda n: (n == nominated, left[n]), default=None
        ):
            left[node] -= asked.gpus
        if usable:
            owner = owners.get(uid_of(pod), "")
            yield PendingPod(key_of(pod), asked.gpus, frozenset(usable), priority_of(pod), node, owner)


def _waits_for_room(pod: Object) -> bool:
    if is_bound(pod) or is_terminating(pod) or pod["spec"].get("schedulingGates"):
        return False
    return not (why := _why_unscheduled(pod)) or bool(_LACKS_DEVICES.search(why))


def _is_predictable(pod: Object) -> bool:
    """Whether it will take GPUs that fit it. If not, keeping them for it could leave them idle for ever."""
    is_usual = pod["spec"].get("schedulerName", "default-scheduler") == "default-scheduler"
    return is_usual and not _OTHER_OBSTACLE.search(_why_unscheduled(pod))


def _why_unscheduled(pod: Object) -> str:
    return str((condition(pod, "PodScheduled", "False") or {}).get("message", ""))


def _holds(node: Node, asked: PodRequests) -> bool:
    has_room = asked.cpus <= (node.cpus or 0) and asked.memory_gb <= (node.memory_gb or 0)
    return node.state == "up" and asked.gpus <= node.gpus and has_room
