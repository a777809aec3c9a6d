"""Finishing the starts and stops of workloads, and handing workloads back to Kubernetes.

A workload is resumed with a scheduling gate on its pods. Once they all exist, gpuplan pins each to its
planned node and lifts the gate.
"""

from collections.abc import Callable
from http import HTTPStatus

from gpuplan.integrations.kubernetes.api import ApiRefusedError, KubernetesApi, RejectedError, wait_for
from gpuplan.integrations.kubernetes.gang import Gang, gang_of, waiting_reasons
from gpuplan.integrations.kubernetes.nodes import HOSTNAME, Nodes
from gpuplan.integrations.kubernetes.notes import open_attempt
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    created,
    is_bound,
    is_gated,
    is_working,
    set_gate,
)
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.units import Instant


def follow_up(api: KubernetesApi, workloads: Workloads, now: Instant, grace: float) -> list[str]:
    """Take each start and stop a step further. It touches only what has gpuplan's marks. Returns warnings."""
    warnings = []
    for kind in workloads.kinds:
        try:
            kind.tend(api, workloads.inventory)
        except (RejectedError, ApiRefusedError) as error:
            warnings.append(f"{kind.name} could not be seen to: {error}")
    for workload in workloads.unfinished():
        try:
            if gang := gang_of(workload):
                _place_pods(api, gang, overdue=now - 2 * grace)
                if gang.is_whole and not gang.run.begun:
                    workload.update_attempt(api, begun=True)
            elif not workload.is_suspended:
                _ungate_all(api, workload)
            elif run := open_attempt(workload.obj):  # Its user has suspended it, or Kueue has.
                workload.stop(api, now if run.begun else None)
            if workload.is_marked:
                workload.follow_up(api)
        except (RejectedError, ApiRefusedError) as error:
            warnings.append(f"{workload}: its pods could not be placed: {error}")
        except UNREADABLE:  # The snapshot warns of it.
            continue
    return warnings


def has_stopped(workload: Workload | None) -> bool:
    """Whether the operator of a suspended workload has told all its pods to go."""
    return workload is None or (workload.is_settled and not (workload.pods and workload.remakes_pods))


def hand_back(
    api: KubernetesApi, workload: Workload, read: Callable[[], Workloads], now: Instant
) -> str | None:
    """Leave the workload to Kubernetes. Returns what was done, or None if nothing was needed."""
    gang = gang_of(workload)
    if workload.is_suspended and not (workload.is_applied or workload.is_marked):
        return None
    if workload.is_suspended or (gang and _can_start_afresh(gang)):
        return _resume(api, workload, read, now)
    had_gates = _ungate_all(api, workload)
    if gang and gang.run.pinned:
        workload.update_attempt(api, pinned=False)
        return "runs on, unpinned; a pod that replaces one of its own still needs gpuplan to lift its gate"
    if gang and any(_waits_for_its_pin(pod, workload) for pod in workload.pods):
        raise ApiRefusedError("one of its pods waits for the node that it was pinned to; delete that pod")
    return "has had its new pods let through" if had_gates else None


def _can_start_afresh(gang: Gang) -> bool:
    """Whether it was started, but nothing would be lost with its pods."""
    if not gang.run.pinned or gang.is_whole or not gang.workload.remakes_pods:
        return False
    gpus_of = gang.workload.inventory.gpus_of
    return not any(is_bound(pod) and (gang.run.begun or gpus_of(pod)) for pod in gang.pods)


def _resume(
    api: KubernetesApi, workload: Workload, read: Callable[[], Workloads], now: Instant
) -> str | None:
    """Let it run unpinned. A pod's pin cannot be undone, so any pods go first."""
    if run := open_attempt(workload.obj):
        workload.stop(api, now if run.begun else None)
    if run or (workload.is_marked and not has_stopped(workload)):
        if not wait_for(lambda: has_stopped(read().get(workload.id))):
            raise ApiRefusedError("its pinned pods have not gone yet; release again")
        if (stopped := read().get(workload.id)) is None:
            return None
        workload = stopped
    workload.let_go(api)
    return "is released"


def _waits_for_its_pin(pod: Object, workload: Workload) -> bool:
    own = {each.spec.get("nodeSelector", {}).get(HOSTNAME) for each in workload.pod_sets()}
    is_pinned = pod["spec"].get("nodeSelector", {}).get(HOSTNAME) not in own
    return is_pinned and not is_bound(pod) and bool(waiting_reasons(pod))


def _place_pods(api: KubernetesApi, gang: Gang, overdue: Instant) -> None:
    """No pod of a new gang passes until all have a place. Any made before `overdue` passes unpinned."""
    places, inventory = gang.places(), gang.workload.inventory
    under_way = not gang.run.pinned or (gang.run.begun and any(map(is_working, gang.pods)))
    complete = all(node for _, node in places) and (gang.run.begun or gang.has_gpu_pods)
    for pod, node in places:
        if complete or under_way:
            _ungate(api, pod, inventory.nodes, node if gang.run.pinned else None)
        elif created(pod) < overdue:
            _ungate(api, pod, inventory.nodes)
    for pod in gang.pods if complete or under_way else ():
        if not inventory.gpus_of(pod):
            _ungate(api, pod, inventory.nodes)


def _ungate_all(api: KubernetesApi, workload: Workload) -> bool:
    """Returns whether any pod had the gate."""
    gated = [pod for pod in workload.pods if is_gated(pod["spec"])]
    for pod in gated:
        _ungate(api, pod, workload.inventory.nodes)
    return bool(gated)


def _ungate(api: KubernetesApi, pod: Object, nodes: Nodes, node: str | None = None) -> None:
    def change(pod: Object) -> None:
        if is_gated(spec := pod["spec"]) and node:
            spec["nodeSelector"] = spec.get("nodeSelector", {}) | nodes.selector(node)
            if more := nodes.tolerations_to_add(spec, node):
                spec["tolerations"] = [*spec.get("tolerations", ()), *more]
        set_gate(spec, False)

    try:
        if is_gated(pod["spec"]):
            api.edit(PODS, pod, change)
    except RejectedError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
