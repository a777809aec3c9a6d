"""Releasing the cluster: services return to their peak, and jobs are left to Kubernetes' own scheduler."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from gpuplan.integrations.interface import ReleaseResult
from gpuplan.integrations.kubernetes.api import ActionRefusedError, KubernetesApi, wait_for
from gpuplan.integrations.kubernetes.gang import Gang, gang_of, waiting_reasons
from gpuplan.integrations.kubernetes.nodes import HOSTNAME
from gpuplan.integrations.kubernetes.objects import UNREADABLE, Object, is_bound, labels
from gpuplan.integrations.kubernetes.recorded_attempts import open_attempt
from gpuplan.integrations.kubernetes.services import scaling
from gpuplan.integrations.kubernetes.start_stop import has_stopped, ungate_all
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import QUEUE, Workload
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant


def release(api: KubernetesApi, read: Callable[[], Workloads], now: Instant) -> ReleaseResult:
    """Hand back every service and workload.

    Services go first, so that their replicas are ahead of the jobs in the scheduler's queue.
    """
    workloads = read()
    steps = {
        f"Service {service.name}": partial(scaling.restore, api, workloads.inventory, service)
        for service in workloads.inventory.settings.services
    }
    done, failed, left = [], [], []
    for workload in workloads.unfinished():
        steps[f"Job {workload.id}"] = partial(_hand_back, api, workload, read, now)
        with suppress(*UNREADABLE):  # Its step reports that.
            if _waits_in_unknown_queue(workload):
                left.append(
                    f"Job {workload.id} still waits: it names the queue '{workload.queue}', which is not in "
                    "queues. Correct its label, or let it go yourself."
                )
    for subject, step in steps.items():
        try:
            if change := step():
                done.append(f"{subject} {change}.")
        except (GpuplanError, *UNREADABLE) as error:
            failed.append(f"{subject} could not be handed back: {str(error).rstrip('.')}.")
    return ReleaseResult(done, failed, left)


def _waits_in_unknown_queue(workload: Workload) -> bool:
    """Whether it is suspended under a queue label that the settings lack, as a misspelt one is.

    It is not let go, since the queue may be that of another installation.
    """
    queue = labels(workload.obj).get(QUEUE)  # A queue of Kueue's is not gpuplan's to know.
    if not queue or workload.inventory.settings.queue(queue):
        return False
    is_waiting = workload.is_suspended and workload.is_admissible
    return is_waiting and not (workload.fault or workload.depends_on_gpuplan)


def _hand_back(
    api: KubernetesApi, workload: Workload, read: Callable[[], Workloads], now: Instant
) -> str | None:
    """Leave the workload to Kubernetes. Returns what was done, or None if nothing was needed."""
    gang = gang_of(workload)
    if workload.is_suspended and not (workload.is_applied or workload.depends_on_gpuplan):
        return None
    if workload.is_suspended or (gang and _can_start_afresh(gang)):
        return _resume(api, workload, read, now)
    had_gates = ungate_all(api, workload)
    if gang and gang.run.pinned:
        workload.update_attempt(api, pinned=False)
        return "runs on, unpinned; a pod that replaces one of its own still needs gpuplan to lift its gate"
    if gang and any(_waits_for_its_pin(pod, workload) for pod in workload.pods):
        raise ActionRefusedError("one of its pods waits for the node that it was pinned to; delete that pod")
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
    if run or (workload.depends_on_gpuplan and not has_stopped(workload)):
        if not wait_for(lambda: has_stopped(read().get(workload.id))):
            raise ActionRefusedError("its pinned pods have not gone yet; release again")
        if (stopped := read().get(workload.id)) is None:
            return None
        workload = stopped
    workload.release(api)
    return "is released"


def _waits_for_its_pin(pod: Object, workload: Workload) -> bool:
    own = {each.spec.get("nodeSelector", {}).get(HOSTNAME) for each in workload.pod_sets()}
    is_pinned = pod["spec"].get("nodeSelector", {}).get(HOSTNAME) not in own
    return is_pinned and not is_bound(pod) and bool(waiting_reasons(pod))
