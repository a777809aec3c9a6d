"""Starting a Job, suspending it, and handing it back to Kubernetes.

To start a Job, gpuplan resumes it with a scheduling gate in its pod template. Once all its pods exist, it
pins each to its planned node and lifts the gate.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from gpuplan.integrations.kubernetes.api import ApiRefusedError, KubernetesApi, RejectedError, wait_for
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    HOSTNAME,
    UNREADABLE,
    Object,
    created,
    key_of,
    node_of,
    requests,
)
from gpuplan.integrations.kubernetes.workloads import (
    LATEST_NOTED,
    RecordedAttempt,
    attempts_annotation,
    ending_of,
    is_applied,
    next_number,
    open_attempt,
    pod_count,
    pod_start,
    recorded_attempts,
)
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.units import Instant

GATE = "gpuplan/placement"
FATAL_REASONS = {"InvalidImageName", "ErrImageNeverPull"}
TRIES = 5


@dataclass(frozen=True, slots=True)
class Gang:
    """The pods of a Job that gpuplan has started, and the places that they still need."""

    job: Object
    run: RecordedAttempt
    inventory: Inventory

    @property
    def pods(self) -> list[Object]:
        return self.inventory.pods_of(self.job)

    @property
    def pod_gpus(self) -> int:
        return requests(self.job["spec"]["template"]["spec"]).gpus

    @property
    def size(self) -> int:
        return pod_count(self.job, self.job["status"].get("succeeded", 0))

    @property
    def is_whole(self) -> bool:
        return sum(map(_is_working, self.pods)) >= self.size

    def reserved_nodes(self) -> list[str]:
        """A node for each pod that is yet to be scheduled."""
        bound = [node_of(pod) for pod in self.pods if node_of(pod)]
        return [*self._pinned(), *self.vacancies()][: max(0, self.size - len(bound))]

    def vacancies(self) -> list[str]:
        """The planned places on working nodes that no pod has, or is on its way to."""
        nodes = {n: gpus for n, gpus in sorted(self.run.nodes.items()) if n in self.inventory.nodes}
        planned = Counter({node: gpus // max(self.pod_gpus, 1) for node, gpus in nodes.items()})
        return list((planned - Counter(map(node_of, self.pods)) - Counter(self._pinned())).elements())

    def stuck_reason(self, now: Instant, grace: float, has_room: bool) -> str | None:
        """Why it should return to the queue. Once it has begun, never while any of its pods works."""
        if self.is_whole or not self.run.pinned or (self.run.begun and any(map(_is_working, self.pods))):
            return None
        if self.run.begun and not self.pods:  # It is about to end, or to replace them.
            return None
        reasons = sorted({reason for pod in self.pods for reason in _waiting_reasons(pod)})
        if fatal := FATAL_REASONS.intersection(reasons):
            return f"Its image cannot be used: {min(fatal)}."
        if not has_room:
            return "A node that it was given has failed, or other pods have taken its GPUs."
        since = max(map(created, self.pods)) if self.run.begun else self._had_its_gpus()
        if now - since <= grace:
            return None
        if len(self.pods) < self.size:
            reasons.append(f"only {len(self.pods)} of {self.size} exist; see the Job's events")
        why = "; ".join(reasons) or "no reason is given"
        return f"Its pods are not all running after {grace:g} s: {why}."

    def _had_its_gpus(self) -> Instant:
        """The time that other pods took to terminate is no part of its own time to start."""
        is_bound = len(self.pods) >= self.size and all(map(node_of, self.pods))
        bound = max(map(pod_start, self.pods), default=math.inf) if is_bound else math.inf
        return max(self.run.started, min(self.run.free_by, bound))

    def _pinned(self) -> list[str]:
        working = (node for node in self.run.nodes if node in self.inventory.nodes)
        by_hostname = {self.inventory.hostname(node): node for node in working}
        waiting = (pod["spec"] for pod in self.pods if not node_of(pod) and not _is_gated(pod["spec"]))
        hostnames = (spec.get("nodeSelector", {}).get(HOSTNAME) for spec in waiting)
        return [by_hostname[hostname] for hostname in hostnames if hostname in by_hostname]


def gang_of(job: Object, inventory: Inventory) -> Gang | None:
    run = open_attempt(job)
    return Gang(job, run, inventory) if run and not (job["spec"].get("suspend") or ending_of(job)) else None


def start(api: KubernetesApi, job: Object, nodes: GpusByNode, now: Instant, free_by: Instant = 0) -> None:
    """Resume a suspended Job behind the gate, and note the attempt. `continue_starts` places its pods."""

    def change(job: Object) -> Object | None:
        if not job["spec"].get("suspend"):
            return None
        run = RecordedAttempt(
            number=next_number(job), started=now, nodes=dict(nodes), free_by=min(free_by, LATEST_NOTED)
        )
        gated = {"spec": _gates(job["spec"]["template"]["spec"], True)}
        return {
            "metadata": {"annotations": attempts_annotation(job, run)},
            "spec": {"suspend": False, "template": gated},
        }

    _update(api, _editable(api, job), change)


def suspend(api: KubernetesApi, job: Object, ended: Instant | None) -> Object:
    """Return the Job to the queue, as it was submitted. With no `ended`, its attempt is forgotten."""

    def change(job: Object) -> Object:
        run = open_attempt(job)
        closed = run.model_copy(update={"ended": ended}) if run and ended is not None else None
        return {"metadata": {"annotations": attempts_annotation(job, closed)}, "spec": {"suspend": True}}

    return _without_gate(api, _update(api, job, change))


def continue_starts(api: KubernetesApi, inventory: Inventory, now: Instant, grace: float) -> list[str]:
    """Place the new pods of started Jobs. It touches only what has gpuplan's marks. Returns warnings."""
    warnings = []
    for job in inventory.jobs.values():
        try:
            if gang := gang_of(job, inventory):
                _place_pods(api, gang, overdue=now - 2 * grace)
                if gang.is_whole and not gang.run.begun:
                    _update_attempt(api, job, begun=True)
            elif not job["spec"].get("suspend"):
                for pod in inventory.pods_of(job):
                    _ungate(api, pod)
            elif run := open_attempt(job):  # Its user has suspended it.
                suspend(api, job, now if run.begun else None)
        except (RejectedError, ApiRefusedError, *UNREADABLE) as error:
            warnings.append(f"Job {key_of(job)}: its pods could not be placed: {error}")
    return warnings


def hand_back(api: KubernetesApi, inventory: Inventory, job: Object, now: Instant) -> str | None:
    """Leave the Job to Kubernetes. Returns what was done, or None if nothing was needed."""
    if ending_of(job):
        return None
    if job["spec"].get("suspend"):
        marked = recorded_attempts(job) or _is_gated(job["spec"]["template"]["spec"])
        return _resume(api, job, now) if is_applied(job, inventory.settings) or marked else None
    pods, gang = inventory.pods_of(job), gang_of(job, inventory)
    if gang and gang.run.pinned and not gang.is_whole and not any(map(node_of, pods)):
        return _resume(api, job, now)
    gated = [pod for pod in pods if _is_gated(pod["spec"])]
    for pod in gated:
        _ungate(api, pod)
    if gang and gang.run.pinned:
        _update_attempt(api, job, pinned=False)
        return "runs on, unpinned; a pod that replaces one of its own still needs gpuplan to lift its gate"
    if gang and any(_waiting_reasons(pod) and not node_of(pod) and _is_pinned(pod, job) for pod in pods):
        raise ApiRefusedError("one of its pods waits for the node that it was pinned to; delete that pod")
    return "has had its new pods let through" if gated else None


def _resume(api: KubernetesApi, job: Object, now: Instant) -> str:
    """Let the Job run unpinned. A pod's pin cannot be undone, so any pods go first."""
    run = open_attempt(job)
    job = suspend(api, job, now if run and run.begun else None) if run else job
    job = _without_gate(api, job)
    if run and not wait_for(lambda: not api.staying_pods(job)):
        raise ApiRefusedError("its pinned pods have not gone yet; release again")
    api.patch("jobs", job, {"spec": {"suspend": False}})
    return "is released"


def _is_pinned(pod: Object, job: Object) -> bool:
    return bool(pod["spec"].get("nodeSelector") != job["spec"]["template"]["spec"].get("nodeSelector"))


def _place_pods(api: KubernetesApi, gang: Gang, overdue: Instant = 0) -> None:
    """No pod of a new gang passes until all have a place. Any made before `overdue` passes unpinned."""
    gated = sorted((pod for pod in gang.pods if _is_gated(pod["spec"])), key=key_of)
    hostnames = [gang.inventory.hostname(node) for node in gang.vacancies()] if gang.run.pinned else []
    under_way = not gang.run.pinned or (gang.run.begun and any(map(_is_working, gang.pods)))
    complete = len(hostnames) >= len(gated) and (gang.run.begun or len(gang.pods) >= gang.size)
    for pod in gated:
        if complete or under_way:
            _ungate(api, pod, hostnames.pop(0) if hostnames else None)
        elif created(pod) < overdue:
            _ungate(api, pod)


def _ungate(api: KubernetesApi, pod: Object, hostname: str | None = None) -> None:
    if _is_gated(pod["spec"]):
        pin = {"nodeSelector": {HOSTNAME: hostname}} if hostname else {}
        try:
            api.patch("pods", pod, {"spec": _gates(pod["spec"], False) | pin})
        except RejectedError:
            if (fresh := api.get("pods", key_of(pod))) and _is_gated(fresh["spec"]):
                raise


def _without_gate(api: KubernetesApi, job: Object) -> Object:
    """Take the gate out of a suspended Job's template. That of any other Job cannot be changed."""
    if not _is_gated(spec := job["spec"]["template"]["spec"]):
        return job
    return api.patch("jobs", _editable(api, job), {"spec": {"template": {"spec": _gates(spec, False)}}})


def _update_attempt(api: KubernetesApi, job: Object, **fields: bool) -> None:
    def change(job: Object) -> Object | None:
        if (run := open_attempt(job)) is None:
            return None
        return {"metadata": {"annotations": attempts_annotation(job, run.model_copy(update=fields))}}

    _update(api, job, change)


def _update(api: KubernetesApi, job: Object, change_of: Callable[[Object], Object | None]) -> Object:
    """Patch the Job as last read. The Job controller writes all the time, so this may take several tries."""
    for _ in range(TRIES):
        try:
            return api.patch("jobs", job, change, guard=True) if (change := change_of(job)) else job
        except RejectedError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        fresh = api.get("jobs", key_of(job))
        if fresh is None or fresh["metadata"]["uid"] != job["metadata"]["uid"]:
            raise ApiRefusedError("it was deleted")
        job = fresh
    raise ApiRefusedError("something else keeps changing it")


def _editable(api: KubernetesApi, job: Object) -> Object:
    """Kubernetes lets a suspended Job's gates change only while it has no start time."""
    if not (job["spec"].get("suspend") and job["status"].get("startTime")):
        return job
    return api.patch("jobs", job, {"status": {"startTime": None}}, "status")


def _is_working(pod: Object) -> bool:
    """Whether the pod runs. An init container counts: it may fetch data for a long time."""
    states = (container.get("state", {}) for container in pod["status"].get("initContainerStatuses", ()))
    return pod["status"].get("phase") == "Running" or any("running" in state for state in states)


def _is_gated(pod_spec: Object) -> bool:
    return any(gate["name"] == GATE for gate in pod_spec.get("schedulingGates", ()))


def _gates(pod_spec: Object, gated: bool) -> Object:
    """The change that adds or removes gpuplan's gate, and keeps any other."""
    others = [gate for gate in pod_spec.get("schedulingGates", ()) if gate["name"] != GATE]
    return {"schedulingGates": [*others, {"name": GATE}] if gated else others or None}


def _waiting_reasons(pod: Object) -> list[str]:
    status = pod["status"]
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    reasons = [container.get("state", {}).get("waiting", {}).get("reason") for container in containers]
    reasons += [c.get("message") for c in status.get("conditions", ()) if c.get("reason") == "Unschedulable"]
    return list(filter(None, reasons))
