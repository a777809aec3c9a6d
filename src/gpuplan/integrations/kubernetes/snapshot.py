"""Building the `Snapshot` of Kubernetes: who holds each GPU, and who waits."""

from collections import Counter
from dataclasses import replace
from operator import attrgetter

from gpuplan.integrations.kubernetes import workloads
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.objects import (
    GPU,
    UNREADABLE,
    Object,
    created,
    instant,
    is_terminating,
    key_of,
    labels,
    node_of,
    requests,
)
from gpuplan.integrations.kubernetes.services import ServiceDeployment, services_of
from gpuplan.integrations.kubernetes.start_stop import Gang, gang_of
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant


class KubernetesSnapshotBuilder:
    """Gives each GPU in an inventory to one owner.

    Claims are met in order, each from what is left: pods that stay, pods of Jobs that were told to start,
    replicas that are asked for, and terminating pods. So a GPU that is changing hands is its next owner's.

    `room` is what a job could be given: GPUs that are free, or whose pods are terminating.
    """

    def __init__(self, inventory: Inventory, now: Instant, grace: float) -> None:
        self._inventory, self._now, self._grace = inventory, now, grace
        self._free = Counter({node.name: node.gpus for node in inventory.nodes.values()})
        self._waiting: list[JobSpec] = []
        self._running: list[Attempt] = []
        self._stuck: dict[str, str] = {}
        services, warnings = services_of(inventory)
        self._warnings = [*inventory.warnings, *warnings]
        jobs = [job for job in inventory.jobs.values() if not workloads.ending_of(job)]
        of_jobs = {key_of(job): self._staying(job) for job in jobs}
        of_services = {service.settings.name: service.staying() for service in services}
        owned = {key_of(pod) for pods in (*of_jobs.values(), *of_services.values()) for pod in pods}
        lone = [pod for pod in inventory.pods if key_of(pod) not in owned]
        surplus = {key_of(pod) for service in services for pod in service.surplus()}
        terminating = {key_of(pod): pod for pod in lone if is_terminating(pod) or key_of(pod) in surplus}

        held = {key: self._claim_for(pods) for key, pods in of_jobs.items()}
        self._holdings = {name: self._claim_for(pods) for name, pods in of_services.items()}
        for pod in (pod for pod in lone if key_of(pod) not in terminating):
            self._add_pod(pod)
        for job in jobs:
            try:
                self._add_job(job, held[key_of(job)])
            except UNREADABLE as error:
                self._warn_of("Job", job, error)
                self._add_as_pods(job, held[key_of(job)])
        self.room = dict(self._free)
        for service in services:
            self._add_pending(service)
        for pod in filter(node_of, terminating.values()):
            self._add_pod(pod, terminating=True)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self._now,
            tuple(self._inventory.nodes.values()),
            sorted(self._waiting, key=attrgetter("submitted", "id")),
            self._running,
            {name: dict(nodes) for name, nodes in self._holdings.items()},
            stuck=self._stuck,
            warnings=self._warnings,
        )

    def _staying(self, job: Object) -> list[Object]:
        return [] if job["spec"].get("suspend") else self._inventory.pods_of(job)

    def _claim(self, node: str, gpus: int) -> Counter[str]:
        taken = Counter({node: min(gpus, self._free[node])})
        self._free.subtract(taken)
        return +taken

    def _claim_for(self, pods: list[Object]) -> Counter[str]:
        return sum((self._claim(node_of(pod), requests(pod["spec"]).gpus) for pod in pods), Counter())

    def _add_pod(self, pod: Object, terminating: bool = False) -> None:
        try:
            job, started = workloads.spec_of_pod(pod, self._inventory), workloads.pod_start(pod)
        except UNREADABLE as error:
            self._warn_of("Pod", pod, error)
            job, started = workloads.plain_spec_of_pod(pod), created(pod)
        if is_terminating(pod):
            job = replace(job, limit_seconds=max(instant(pod["metadata"]["deletionTimestamp"]) - started, 1))
        if nodes := self._claim_for([pod]):
            attempt = Attempt(job, max(started, job.submitted), dict(nodes), terminating=terminating)
            self._running.append(attempt)
        elif not node_of(pod) and workloads.NO_NODE not in job.nodes:
            self._waiting.append(job)

    def _add_job(self, obj: Object, nodes: Counter[str]) -> None:
        job, warning = workloads.spec_of_job(obj, self._inventory)
        self._warnings += filter(None, [warning, self._queue_warning(obj, job)])
        if job is None:  # Its pods may have GPUs even so, as from a LimitRange.
            self._add_as_pods(obj, nodes)
            return
        if gang := gang_of(obj, self._inventory):
            nodes += self._reserve(gang)
        pods = self._staying(obj)
        if nodes:
            attempt = workloads.attempts_of(obj, job, pods)[-1]
            self._running.append(replace(attempt, started=min(attempt.started, self._now), nodes=dict(nodes)))
        elif gang:  # It has no node now, and cannot be started before it is withdrawn.
            self._waiting.append(replace(job, managed=False))
        elif not any(map(node_of, pods)) and (job.managed or workloads.NO_NODE not in job.nodes):
            # New pods must not read a checkpoint that the old ones are still writing.
            gone = self._inventory.job_gone_by(obj)
            self._waiting.append(replace(job, earliest=gone) if job.managed and gone > self._now else job)

    def _add_as_pods(self, job: Object, claimed: Counter[str]) -> None:
        self._free.update(claimed)
        for pod in self._staying(job):
            self._add_pod(pod)

    def _warn_of(self, kind: str, obj: Object, error: Exception) -> None:
        self._warnings.append(
            f"{kind} {key_of(obj)} cannot be read ({error!r:.200}), so only its GPUs are counted."
        )

    def _reserve(self, gang: Gang) -> Counter[str]:
        nodes = sum((self._claim(node, gang.pod_gpus) for node in gang.reserved_nodes()), Counter[str]())
        unplaced = gang.size - sum(bool(node_of(pod)) for pod in gang.pods)
        has_room = nodes.total() >= unplaced * gang.pod_gpus
        stuck_reason = gang.stuck_reason(self._now, self._grace, has_room)
        if stuck_reason and workloads.is_applied(gang.job, self._inventory.settings):
            self._stuck[key_of(gang.job)] = stuck_reason
        return nodes

    def _add_pending(self, service: ServiceDeployment) -> None:
        """On its own nodes first, then on the emptiest, which the scheduler prefers."""
        holding, gpus = self._holdings[service.settings.name], service.settings.replica_gpus
        for _ in range(service.pending()):
            roomy = [node for node in service.open_nodes() if self._free[node] >= gpus]
            if not roomy:
                return
            holding += self._claim(max(roomy, key=lambda node: (node in holding, self._free[node])), gpus)

    def _queue_warning(self, obj: Object, job: JobSpec | None) -> str | None:
        if (name := labels(obj).get(workloads.QUEUE)) is None or is_terminating(obj):
            return None
        if not self._inventory.settings.queue(name):
            return f"Job {key_of(obj)} names the queue '{name}', which is not in queues."
        if workloads.KUEUE in labels(obj):
            return f"Job {key_of(obj)} is also in a queue of Kueue, so gpuplan leaves it alone."
        if job and workloads.NO_NODE in job.nodes:
            return f"Job {job.id} cannot start: no node matches its selector, affinity and tolerations."
        if job is None and obj["spec"].get("suspend"):
            return f"Job {key_of(obj)} asks for no {GPU}, so gpuplan will not start it; unsuspend it."
        return None
