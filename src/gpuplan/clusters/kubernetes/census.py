"""Who holds each GPU.

Claims are met in order, each from what is left: pods that stay, pods of Jobs that were told to start,
replicas that are asked for, and pods that are leaving. So a GPU that is changing hands is its next owner's.
"""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

from gpuplan.clusters.kubernetes.gangs import Gang, gang_of
from gpuplan.clusters.kubernetes.pods import is_leaving, node_of
from gpuplan.clusters.kubernetes.services import Service, services_of
from gpuplan.clusters.kubernetes.submissions import (
    KUEUE,
    NO_NODE,
    is_applied,
    job_submission,
    pod_submission,
)
from gpuplan.clusters.kubernetes.view import View
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.kubernetes.jobs import QUEUE, attempts_of, ending_of, pod_start
from gpuplan.history.kubernetes.objects import GPU, Object, instant, key_of, labels, requests


class Census:
    """`room` is what a job could be given: GPUs that are free, or whose pods are leaving."""

    def __init__(self, view: View, now: Instant, grace: float) -> None:
        self._view, self._now, self._grace = view, now, grace
        self._free = Counter({node.name: node.gpus for node in view.nodes.values()})
        self._waiting: list[Submission] = []
        self._running: list[Attempt] = []
        self._stuck: dict[str, str] = {}
        services, warnings = services_of(view)
        self._warnings = [*view.warnings, *warnings]
        jobs = [job for job in view.jobs.values() if not ending_of(job)]
        of_jobs = {key_of(job): self._staying(job) for job in jobs}
        of_services = {service.settings.name: service.staying() for service in services}
        owned = {key_of(pod) for pods in (*of_jobs.values(), *of_services.values()) for pod in pods}
        lone = [pod for pod in view.pods if key_of(pod) not in owned]
        surplus = {key_of(pod) for service in services for pod in service.surplus()}
        leaving = {key_of(pod): pod for pod in lone if is_leaving(pod) or key_of(pod) in surplus}

        held = {key: self._seat(pods) for key, pods in of_jobs.items()}
        self._holdings = {name: self._seat(pods) for name, pods in of_services.items()}
        for pod in (pod for pod in lone if key_of(pod) not in leaving):
            self._add_pod(pod)
        for job in jobs:
            self._add_job(job, held[key_of(job)])
        self.room = dict(self._free)
        for service in services:
            self._add_pending(service)
        for pod in filter(node_of, leaving.values()):
            self._add_pod(pod, remnant=True)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self._now,
            tuple(self._view.nodes.values()),
            sorted(self._waiting, key=attrgetter("submitted", "id")),
            self._running,
            {name: dict(nodes) for name, nodes in self._holdings.items()},
            stuck=self._stuck,
            warnings=self._warnings,
        )

    def _staying(self, job: Object) -> list[Object]:
        return [] if job["spec"].get("suspend") else self._view.pods_of(job)

    def _take(self, node: str, gpus: int) -> Counter[str]:
        taken = Counter({node: min(gpus, self._free[node])})
        self._free.subtract(taken)
        return +taken

    def _seat(self, pods: list[Object]) -> Counter[str]:
        return sum((self._take(node_of(pod), requests(pod["spec"]).gpus) for pod in pods), Counter())

    def _add_pod(self, pod: Object, remnant: bool = False) -> None:
        job, started = pod_submission(pod, self._view), pod_start(pod)
        if is_leaving(pod):
            job = replace(job, limit_seconds=max(instant(pod["metadata"]["deletionTimestamp"]) - started, 1))
        if nodes := self._seat([pod]):
            self._running.append(Attempt(job, max(started, job.submitted), dict(nodes), remnant=remnant))
        elif not node_of(pod) and NO_NODE not in job.nodes:
            self._waiting.append(job)

    def _add_job(self, thing: Object, nodes: Counter[str]) -> None:
        job, warning = job_submission(thing, self._view)
        self._warnings += filter(None, [warning, self._misuse(thing, job)])
        if job is None:
            return
        if gang := gang_of(thing, self._view):
            nodes += self._keep_promise(gang)
        pods = self._staying(thing)
        if nodes:
            attempt = attempts_of(thing, job, pods)[-1]
            self._running.append(replace(attempt, started=min(attempt.started, self._now), nodes=dict(nodes)))
        elif gang:  # It has no node now, and cannot be started before it is withdrawn.
            self._waiting.append(replace(job, managed=False))
        elif not any(map(node_of, pods)) and (job.managed or NO_NODE not in job.nodes):
            self._waiting.append(job)

    def _keep_promise(self, gang: Gang) -> Counter[str]:
        nodes = sum((self._take(node, gang.pod_gpus) for node in gang.promised()), Counter[str]())
        unplaced = gang.size - sum(bool(node_of(pod)) for pod in gang.pods)
        trouble = gang.trouble(self._now, self._grace, has_room=nodes.total() >= unplaced * gang.pod_gpus)
        if trouble and is_applied(gang.job, self._view.settings):
            self._stuck[key_of(gang.job)] = trouble
        return nodes

    def _add_pending(self, service: Service) -> None:
        """On its own nodes first, then on the emptiest, which the scheduler prefers."""
        holding, gpus = self._holdings[service.settings.name], service.settings.replica_gpus
        for _ in range(service.pending()):
            roomy = [node for node in service.open_nodes() if self._free[node] >= gpus]
            if not roomy:
                return
            holding += self._take(max(roomy, key=lambda node: (node in holding, self._free[node])), gpus)

    def _misuse(self, thing: Object, job: Submission | None) -> str | None:
        if (name := labels(thing).get(QUEUE)) is None or is_leaving(thing):
            return None
        if not self._view.settings.queue(name):
            return f"Job {key_of(thing)} names the queue '{name}', which is not in queues."
        if KUEUE in labels(thing):
            return f"Job {key_of(thing)} is also in a queue of Kueue, so gpuplan leaves it alone."
        if job and NO_NODE in job.nodes:
            return f"Job {job.id} cannot start: no node matches its selector, affinity and tolerations."
        if job is None and thing["spec"].get("suspend"):
            return f"Job {key_of(thing)} asks for no {GPU}, so gpuplan will not start it; unsuspend it."
        return None
