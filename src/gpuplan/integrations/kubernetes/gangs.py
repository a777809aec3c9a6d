"""A Job that gpuplan has started: the places that its pods still need, and whether they will get them.

Starting and suspending Jobs. Each pod is made behind a gate, pinned to its node, and let through.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from gpuplan.integrations.kubernetes.api import ApiRefusedError, KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.jobs import (
    RecordedAttempt,
    ending_of,
    next_number,
    noting,
    open_attempt,
    pod_count,
)
from gpuplan.integrations.kubernetes.objects import (
    HOSTNAME,
    UNFINISHED,
    Object,
    created,
    gates,
    is_gated,
    is_leaving,
    is_working,
    key_of,
    node_of,
    requests,
    waiting_reasons,
)
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.units import Instant

HOPELESS = {"InvalidImageName", "ErrImageNeverPull"}

TRIES = 5
# How long a call waits for Kubernetes' own controllers. What is unfinished then, the next look finishes.
PATIENCE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class Gang:
    job: Object
    run: RecordedAttempt
    view: Inventory

    @property
    def pods(self) -> list[Object]:
        return self.view.pods_of(self.job)

    @property
    def pod_gpus(self) -> int:
        return requests(self.job["spec"]["template"]["spec"]).gpus

    @property
    def size(self) -> int:
        return pod_count(self.job, self.job["status"].get("succeeded", 0))

    @property
    def is_whole(self) -> bool:
        return sum(map(is_working, self.pods)) >= self.size

    def promised(self) -> list[str]:
        """A node for each pod that is yet to be scheduled."""
        bound = [node_of(pod) for pod in self.pods if node_of(pod)]
        return [*self._pinned(), *self.vacancies()][: max(0, self.size - len(bound))]

    def vacancies(self) -> list[str]:
        """The planned places on working nodes that no pod has, or is on its way to."""
        nodes = {n: gpus for n, gpus in sorted(self.run.nodes.items()) if n in self.view.nodes}
        planned = Counter({node: gpus // max(self.pod_gpus, 1) for node, gpus in nodes.items()})
        return list((planned - Counter(map(node_of, self.pods)) - Counter(self._pinned())).elements())

    def trouble(self, now: Instant, grace: float, has_room: bool) -> str | None:
        """Why it should return to the queue. Once it has begun, never while any of its pods works."""
        if self.is_whole or not self.run.pinned or (self.run.begun and any(map(is_working, self.pods))):
            return None
        if self.run.begun and not self.pods:  # It is about to end, or to replace them.
            return None
        reasons = sorted({reason for pod in self.pods for reason in waiting_reasons(pod)})
        if hopeless := HOPELESS.intersection(reasons):
            return f"Its image cannot be used: {min(hopeless)}."
        if not has_room:
            return "A node that it was given has failed, or other pods have taken its GPUs."
        since = max(map(created, self.pods)) if self.run.begun else self.run.started
        if now - since <= grace:
            return None
        if len(self.pods) < self.size:
            reasons.append(f"only {len(self.pods)} of {self.size} exist; see the Job's events")
        return (
            f"Its pods are not all running after {grace:g} s: {'; '.join(reasons) or 'no reason is given'}."
        )

    def _pinned(self) -> list[str]:
        by_hostname = {self.view.hostname(node): node for node in self.run.nodes if node in self.view.nodes}
        waiting = (pod["spec"] for pod in self.pods if not node_of(pod) and not is_gated(pod["spec"]))
        hosts = (spec.get("nodeSelector", {}).get(HOSTNAME) for spec in waiting)
        return [by_hostname[host] for host in hosts if host in by_hostname]


def gang_of(job: Object, view: Inventory) -> Gang | None:
    run = open_attempt(job)
    return Gang(job, run, view) if run and not (job["spec"].get("suspend") or ending_of(job)) else None


def start(api: KubernetesApi, job: Object, nodes: GpusByNode, now: Instant) -> None:
    def change(job: Object) -> Object | None:
        if not job["spec"].get("suspend"):
            return None
        run = RecordedAttempt(number=next_number(job), started=now, nodes=dict(nodes))
        gated = {"spec": gates(job["spec"]["template"]["spec"], True)}
        return {"metadata": {"annotations": noting(job, run)}, "spec": {"suspend": False, "template": gated}}

    update(api, _editable(api, job), change)


def suspend(api: KubernetesApi, job: Object, ended: Instant | None) -> Object:
    """Back to the queue, as it was submitted. With no `ended`, its run is forgotten."""

    def change(job: Object) -> Object:
        run = open_attempt(job)
        closed = run.model_copy(update={"ended": ended}) if run and ended is not None else None
        return {"metadata": {"annotations": noting(job, closed)}, "spec": {"suspend": True}}

    return without_gate(api, update(api, job, change))


def without_gate(api: KubernetesApi, job: Object) -> Object:
    """Of a suspended Job. The template of any other cannot be changed."""
    if not is_gated(spec := job["spec"]["template"]["spec"]):
        return job
    return api.patch("jobs", _editable(api, job), {"spec": {"template": {"spec": gates(spec, False)}}})


def amend(api: KubernetesApi, job: Object, **fields: bool) -> None:
    def change(job: Object) -> Object | None:
        if (run := open_attempt(job)) is None:
            return None
        return {"metadata": {"annotations": noting(job, run.model_copy(update=fields))}}

    update(api, job, change)


def update(api: KubernetesApi, job: Object, change_of: Callable[[Object], Object | None]) -> Object:
    """The Job controller writes to a Job all the time, so a guarded change may need several tries."""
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


def tend(api: KubernetesApi, view: Inventory, now: Instant, grace: float) -> list[str]:
    """Carry on with the starts already made. It touches only what has gpuplan's marks. Returns warnings."""
    warnings = []
    for job in view.jobs.values():
        try:
            if gang := gang_of(job, view):
                place(api, gang, overdue=now - 2 * grace)
                if gang.is_whole and not gang.run.begun:
                    amend(api, job, begun=True)
            elif not job["spec"].get("suspend"):
                for pod in view.pods_of(job):
                    let_through(api, pod)
            elif run := open_attempt(job):  # Its user has suspended it.
                suspend(api, job, now if run.begun else None)
        except (RejectedError, ApiRefusedError) as error:
            warnings.append(f"Job {key_of(job)}: its pods could not be placed: {error}")
    return warnings


def place(api: KubernetesApi, gang: Gang, overdue: Instant = 0) -> None:
    """No pod of a new gang passes until all have a place. Any made before `overdue` passes unpinned."""
    gated = sorted((pod for pod in gang.pods if is_gated(pod["spec"])), key=key_of)
    hosts = [gang.view.hostname(node) for node in gang.vacancies()] if gang.run.pinned else []
    under_way = not gang.run.pinned or (gang.run.begun and any(map(is_working, gang.pods)))
    complete = len(hosts) >= len(gated) and (gang.run.begun or len(gang.pods) >= gang.size)
    for pod in gated:
        if complete or under_way:
            let_through(api, pod, hosts.pop(0) if hosts else None)
        elif created(pod) < overdue:
            let_through(api, pod)


def let_through(api: KubernetesApi, pod: Object, hostname: str | None = None) -> None:
    if is_gated(pod["spec"]):
        pin = {"nodeSelector": {HOSTNAME: hostname}} if hostname else {}
        try:
            api.patch("pods", pod, {"spec": gates(pod["spec"], False) | pin})
        except RejectedError:
            if (fresh := api.get("pods", key_of(pod))) and is_gated(fresh["spec"]):
                raise


def staying_pods(api: KubernetesApi, owner: Object) -> list[Object]:
    """Of a Job or a Deployment, read afresh."""
    selector = ",".join(map("=".join, owner["spec"]["selector"].get("matchLabels", {}).items()))
    pods = api.items("pods", owner["metadata"]["namespace"], labelSelector=selector, fieldSelector=UNFINISHED)
    return [pod for pod in pods if not is_leaving(pod)]


def wait_for(is_done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return done


def _editable(api: KubernetesApi, job: Object) -> Object:
    """Kubernetes lets a suspended Job's gates change only while it has no start time."""
    if not (job["spec"].get("suspend") and job["status"].get("startTime")):
        return job
    return api.patch("jobs", job, {"status": {"startTime": None}}, "status")
