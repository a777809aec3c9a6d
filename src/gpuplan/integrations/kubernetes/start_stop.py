"""Finishing the starts and stops of workloads.

A workload is resumed with a scheduling gate on its pods. Once they all exist, gpuplan pins each to its
planned node and lifts the gate. The gate cannot leave a running job's template, so a pod that replaces
another is gated too, and takes that pod's place.

A workload is stopped by suspending it. Its operator then deletes its pods, whose grace period gpuplan neither
shortens nor waits for. The next job is pinned at once, and its pods are pending until the old ones have gone.
"""

from http import HTTPStatus

from gpuplan.integrations.kubernetes.api import ActionRefusedError, KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.gang import Gang, gang_of
from gpuplan.integrations.kubernetes.nodes import Nodes
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    created,
    is_gated,
    is_working,
    set_gate,
)
from gpuplan.integrations.kubernetes.recorded_attempts import open_attempt
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.units import Instant


def follow_up(api: KubernetesApi, workloads: Workloads, now: Instant, grace: float) -> list[str]:
    """Take each start and stop a step further. It touches only what has gpuplan's marks. Returns warnings."""
    warnings = []
    for kind in workloads.kinds:
        try:
            kind.reconcile(api, workloads.inventory)
        except (RejectedError, ActionRefusedError) as error:
            warnings.append(f"{kind.name} could not be brought up to date: {error}")
    for workload in workloads.unfinished():
        try:
            if gang := gang_of(workload):
                _place_pods(api, gang, overdue=now - 2 * grace)
                if gang.is_whole and not gang.run.begun:
                    workload.update_attempt(api, begun=True)
            elif not workload.is_suspended:
                ungate_all(api, workload)
            elif run := open_attempt(workload.obj):  # Its user has suspended it, or Kueue has.
                workload.stop(api, now if run.begun else None)
            if workload.depends_on_gpuplan:
                workload.follow_up(api)
        except (RejectedError, ActionRefusedError) as error:
            warnings.append(f"{workload}: its pods could not be placed: {error}")
        except UNREADABLE:  # The snapshot warns of it.
            continue
    return warnings


def has_stopped(workload: Workload | None) -> bool:
    """Whether the operator of a suspended workload has told all its pods to go."""
    return workload is None or (workload.is_settled and not (workload.pods and workload.remakes_pods))


def _place_pods(api: KubernetesApi, gang: Gang, overdue: Instant) -> None:
    """Pin the gated pods, and lift their gates.

    No pod of a new gang passes until all have a place. A pod that was made before `overdue` passes unpinned,
    and so does one whose node has failed while others of its gang run.
    """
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


def ungate_all(api: KubernetesApi, workload: Workload) -> bool:
    """Lift the gate of each of its pods, without pinning them. Returns whether any had the gate."""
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
