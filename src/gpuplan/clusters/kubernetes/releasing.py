"""Handing everything back to Kubernetes."""

from functools import partial

from gpuplan.clusters.kubernetes import starting
from gpuplan.clusters.kubernetes.api import Api, RefusedError
from gpuplan.clusters.kubernetes.gangs import gang_of
from gpuplan.clusters.kubernetes.pods import is_gated, node_of, waiting_reasons
from gpuplan.clusters.kubernetes.services import Service
from gpuplan.clusters.kubernetes.submissions import is_applied
from gpuplan.clusters.kubernetes.view import View
from gpuplan.clusters.protocol import Released
from gpuplan.config.services import ServiceSettings
from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.units import Instant
from gpuplan.history.kubernetes.jobs import ending_of
from gpuplan.history.kubernetes.objects import Object, requests
from gpuplan.history.kubernetes.runs import open_run, runs_of


def release(api: Api, view: View, now: Instant) -> Released:
    """Services go first, so that their replicas are ahead of the jobs in the scheduler's queue."""
    steps = {f"Service {s.name}": partial(_restore, api, view, s) for s in view.settings.services}
    steps |= {f"Job {key}": partial(_free, api, view, job, now) for key, job in view.jobs.items()}
    done, failed = [], []
    for subject, step in steps.items():
        try:
            if change := step():
                done.append(f"{subject} {change}.")
        except GpuplanError as error:
            failed.append(f"{subject} could not be handed back: {str(error).rstrip('.')}.")
    return Released(done, failed)


def _restore(api: Api, view: View, settings: ServiceSettings) -> str | None:
    if (deployment := view.deployments.get(settings.deployment or "")) is None:
        if settings.apply:
            raise RefusedError(f"there is no Deployment {settings.deployment}")
        return None
    service = Service(settings, deployment, view)
    scaler = service.autoscaler
    service.choose(api, [])
    if not (settings.apply or (scaler and scaler.original is not None)):
        return None
    gpus = requests(deployment["spec"]["template"]["spec"]).gpus or settings.replica_gpus
    peak = settings.max_gpus // gpus
    if scaler:
        floor = scaler.restore(api, peak)
        if scaler.ceiling < peak:
            raise RefusedError(f"{scaler} allows {scaler.ceiling} replicas, and its peak is {peak}")
        own = scaler.floor if scaler.original is None else scaler.original
        return None if floor is None else f"has a floor of {floor} replicas in {scaler}, whose own was {own}"
    if service.asked >= peak:
        return None
    service.scale(api, peak)
    starting.wait_for(lambda: len(starting.staying_pods(api, deployment)) >= peak)
    return f"is back at {peak} replicas"


def _free(api: Api, view: View, job: Object, now: Instant) -> str | None:
    if ending_of(job):
        return None
    if job["spec"].get("suspend"):
        marked = runs_of(job) or is_gated(job["spec"]["template"]["spec"])
        return _resume(api, job, now) if is_applied(job, view.settings) or marked else None
    pods, gang = view.pods_of(job), gang_of(job, view)
    if gang and gang.run.pinned and not gang.is_whole and not any(map(node_of, pods)):
        return _resume(api, job, now)
    gated = [pod for pod in pods if is_gated(pod["spec"])]
    for pod in gated:
        starting.let_through(api, pod)
    if gang and gang.run.pinned:
        starting.amend(api, job, pinned=False)
        return "runs on, unpinned; a pod that replaces one of its own still needs gpuplan to lift its gate"
    if gang and any(waiting_reasons(pod) and not node_of(pod) and _is_pinned(pod, job) for pod in pods):
        raise RefusedError("one of its pods waits for the node that it was pinned to; delete that pod")
    return "has had its new pods let through" if gated else None


def _resume(api: Api, job: Object, now: Instant) -> str:
    """A pod's pin cannot be undone, so any pods go first."""
    run = open_run(job)
    job = starting.suspend(api, job, now if run and run.begun else None) if run else job
    job = starting.without_gate(api, job)
    if run and not starting.wait_for(lambda: not starting.staying_pods(api, job)):
        raise RefusedError("its pinned pods have not gone yet; release again")
    api.patch("jobs", job, {"spec": {"suspend": False}})
    return "is released"


def _is_pinned(pod: Object, job: Object) -> bool:
    return bool(pod["spec"].get("nodeSelector") != job["spec"]["template"]["spec"].get("nodeSelector"))
