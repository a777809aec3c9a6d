"""Starting and suspending Jobs. Each pod is made behind a gate, pinned to its node, and let through."""

import time
from collections.abc import Callable
from http import HTTPStatus

from gpuplan.clusters.kubernetes.api import Api, RefusedError, RejectedError
from gpuplan.clusters.kubernetes.gangs import Gang, gang_of
from gpuplan.clusters.kubernetes.pods import HOSTNAME, UNFINISHED, gates, is_gated, is_leaving, is_working
from gpuplan.clusters.kubernetes.view import View
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import GpusByNode
from gpuplan.history.kubernetes.objects import Object, created, key_of
from gpuplan.history.kubernetes.runs import Run, next_number, noting, open_run

TRIES = 5
# How long a call waits for Kubernetes' own controllers. What is unfinished then, the next look finishes.
PATIENCE_SECONDS = 2.0


def start(api: Api, job: Object, nodes: GpusByNode, now: Instant) -> None:
    def change(job: Object) -> Object | None:
        if not job["spec"].get("suspend"):
            return None
        run = Run(number=next_number(job), started=now, nodes=dict(nodes))
        gated = {"spec": gates(job["spec"]["template"]["spec"], True)}
        return {"metadata": {"annotations": noting(job, run)}, "spec": {"suspend": False, "template": gated}}

    update(api, _editable(api, job), change)


def suspend(api: Api, job: Object, ended: Instant | None) -> Object:
    """Back to the queue, as it was submitted. With no `ended`, its run is forgotten."""

    def change(job: Object) -> Object:
        run = open_run(job)
        closed = run.model_copy(update={"ended": ended}) if run and ended is not None else None
        return {"metadata": {"annotations": noting(job, closed)}, "spec": {"suspend": True}}

    return without_gate(api, update(api, job, change))


def without_gate(api: Api, job: Object) -> Object:
    """Of a suspended Job. The template of any other cannot be changed."""
    if not is_gated(spec := job["spec"]["template"]["spec"]):
        return job
    return api.patch("jobs", _editable(api, job), {"spec": {"template": {"spec": gates(spec, False)}}})


def amend(api: Api, job: Object, **fields: bool) -> None:
    def change(job: Object) -> Object | None:
        if (run := open_run(job)) is None:
            return None
        return {"metadata": {"annotations": noting(job, run.model_copy(update=fields))}}

    update(api, job, change)


def update(api: Api, job: Object, change_of: Callable[[Object], Object | None]) -> Object:
    """The Job controller writes to a Job all the time, so a guarded change may need several tries."""
    for _ in range(TRIES):
        try:
            return api.patch("jobs", job, change, guard=True) if (change := change_of(job)) else job
        except RejectedError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
        fresh = api.get("jobs", key_of(job))
        if fresh is None or fresh["metadata"]["uid"] != job["metadata"]["uid"]:
            raise RefusedError("it was deleted")
        job = fresh
    raise RefusedError("something else keeps changing it")


def tend(api: Api, view: View, now: Instant, grace: float) -> list[str]:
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
            elif run := open_run(job):  # Its user has suspended it.
                suspend(api, job, now if run.begun else None)
        except (RejectedError, RefusedError) as error:
            warnings.append(f"Job {key_of(job)}: its pods could not be placed: {error}")
    return warnings


def place(api: Api, gang: Gang, overdue: Instant = 0) -> None:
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


def let_through(api: Api, pod: Object, hostname: str | None = None) -> None:
    if is_gated(pod["spec"]):
        pin = {"nodeSelector": {HOSTNAME: hostname}} if hostname else {}
        try:
            api.patch("pods", pod, {"spec": gates(pod["spec"], False) | pin})
        except RejectedError:
            if (fresh := api.get("pods", key_of(pod))) and is_gated(fresh["spec"]):
                raise


def staying_pods(api: Api, owner: Object) -> list[Object]:
    """Of a Job or a Deployment, read afresh."""
    selector = ",".join(map("=".join, owner["spec"]["selector"].get("matchLabels", {}).items()))
    pods = api.items("pods", owner["metadata"]["namespace"], labelSelector=selector, fieldSelector=UNFINISHED)
    return [pod for pod in pods if not is_leaving(pod)]


def wait_for(is_done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (done := is_done()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return done


def _editable(api: Api, job: Object) -> Object:
    """Kubernetes lets a suspended Job's gates change only while it has no start time."""
    if not (job["spec"].get("suspend") and job["status"].get("startTime")):
        return job
    return api.patch("jobs", job, {"status": {"startTime": None}}, "status")
