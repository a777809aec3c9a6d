"""Building the `Snapshot` of Kubernetes: who holds each GPU, and who waits."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

from gpuplan.integrations.kubernetes.attempts import attempt, attempts_of
from gpuplan.integrations.kubernetes.gang import Gang, gang_of
from gpuplan.integrations.kubernetes.job_specs import NO_NODE, spec_of, spec_of_observed
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    gone_by,
    is_bound,
    is_finished,
    is_terminating,
    uid_of,
)
from gpuplan.integrations.kubernetes.observed import REPLICATED, ObservedWork, alone, observed_work
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.services import ServiceDeployment, services_of
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant

# A workload that its operator is still suspending is looked at again after this long.
SETTLING_SECONDS = 10


class KubernetesSnapshotBuilder:
    """Gives each GPU in an inventory to one owner.

    Claims are met in order, each from what is left: pods that stay, pods of jobs that were told to start,
    replicas that are asked for, and terminating pods. So a GPU that is changing hands is its next owner's.

    `room` is what a job could be given: GPUs that are free, or whose pods are terminating.
    """

    def __init__(self, workloads: Workloads, now: Instant, grace: float) -> None:
        inventory = self._inventory = workloads.inventory
        self._now, self._grace = now, grace
        self._free = Counter({node.name: node.gpus for node in inventory.nodes.working.values()})
        self._waiting: list[JobSpec] = []
        self._running: list[Attempt] = []
        self._stuck: dict[str, str] = {}
        self._faults: dict[str, str] = {}
        self._services, warnings = services_of(inventory)
        self._warnings = [*inventory.nodes.warnings, *warnings]
        jobs = workloads.unfinished()
        surplus = {uid_of(pod) for service in self._services for pod in service.surplus()}
        owned = {uid_of(pod) for job in jobs for pod in _staying(job)}
        owned |= {uid_of(pod) for service in self._services for pod in service.staying()}
        others = [pod for pod in inventory.gpu_pods if uid_of(pod) not in owned]
        # The pods of a workload that is suspended or over are about to be deleted.
        leaving = surplus | {uid_of(pod) for workload in workloads for pod in workload.all_pods}
        leaving |= {uid_of(pod) for pod in others if is_terminating(pod)}

        held = {job.id: self._claim_for(_staying(job)) for job in jobs}
        self._holdings = {s.settings.name: self._claim_for(s.staying()) for s in self._services}
        self._add_observed([pod for pod in others if uid_of(pod) not in leaving])
        for job in jobs:
            try:
                self._add_workload(job, held[job.id])
            except UNREADABLE as error:
                self._warn_of(str(job), error)
                self._add_as_pods(job, held[job.id])
        self.room = dict(self._free)
        for service in self._services:
            self._add_pending(service)
        for pod in others:
            if uid_of(pod) in leaving and is_bound(pod):
                self._add_work(alone(pod), terminating=True)

    def snapshot(self) -> Snapshot:
        inventory = self._inventory
        beside = [pod for pod in inventory.items(PODS) if not (is_finished(pod) or inventory.gpus_of(pod))]
        beside += (pod for service in self._services for pod in service.placed())
        return Snapshot(
            self._now,
            inventory.nodes.left_beside(beside, inventory.devices),
            sorted(self._waiting, key=attrgetter("submitted", "id")),
            self._running,
            {name: dict(nodes) for name, nodes in self._holdings.items()},
            stuck=self._stuck,
            warnings=self._warnings,
            unplanned=self._faults,
            interrupted=inventory.nodes.interrupted,
        )

    def _claim(self, node: str, gpus: int) -> Counter[str]:
        taken = Counter({node: min(gpus, self._free[node])})
        self._free.subtract(taken)
        return +taken

    def _claim_for(self, pods: Iterable[Object]) -> Counter[str]:
        inventory = self._inventory
        return sum((self._claim(inventory.nodes.of(pod), inventory.gpus_of(pod)) for pod in pods), Counter())

    def _add_observed(self, pods: list[Object]) -> None:
        """Finished pods of the same job still say when it began."""
        inventory = self._inventory
        finished = [
            pod for pod in inventory.items(PODS) if pods and is_finished(pod) and inventory.gpus_of(pod)
        ]
        for work in observed_work([*pods, *finished], inventory):
            if work.unfinished:
                self._add_work(work)

    def _add_work(self, work: ObservedWork, terminating: bool = False) -> None:
        nodes, pod = self._claim_for(work.unfinished), work.pods[0]
        try:
            job = spec_of_observed(work, self._inventory)
        except UNREADABLE as error:
            self._warn_of(work.id, error)
            job = JobSpec(
                work.id, max(nodes.total(), 1), submitted=self._now, manager="kubernetes", managed=False
            )
        if nodes:
            if is_terminating(pod):
                job = replace(job, limit_seconds=max(gone_by(pod) - work.started, 1))
            self._running.append(replace(attempt(job, work.started, dict(nodes)), terminating=terminating))
        elif not (
            any(map(is_bound, work.unfinished)) or NO_NODE in job.nodes or work.owner["kind"] in REPLICATED
        ):
            self._waiting.append(job)

    def _add_workload(self, workload: Workload, nodes: Counter[str]) -> None:
        job, warning = spec_of(workload)
        self._warnings += filter(None, [warning])
        if fault := _fault_of(workload, job):
            self._faults[workload.id] = f"{workload} {fault}."
            self._warnings.append(self._faults[workload.id])
        if job is None:  # Its pods may have GPUs even so, as from a LimitRange.
            self._add_as_pods(workload, nodes)
            return
        if gang := gang_of(workload):
            nodes += self._reserve(gang)
        if nodes:
            current = attempts_of(workload, job)[-1]
            self._running.append(replace(current, started=min(current.started, self._now), nodes=dict(nodes)))
        elif gang:  # It has no node now, and cannot be started before it is withdrawn.
            self._waiting.append(replace(job, managed=False))
        elif job.managed and (ready := ready_at(workload, self._now)) > self._now:
            self._waiting.append(replace(job, earliest=ready))
        elif workload.id in self._faults and not any(map(is_bound, workload.pods)):
            self._waiting.append(replace(job, nodes=(NO_NODE,)))  # So that no plan gives it a start.
        elif job.managed or NO_NODE not in job.nodes:
            gpu_pods = filter(self._inventory.gpus_of, _staying(workload))
            self._waiting += [] if any(map(is_bound, gpu_pods)) else [job]

    def _add_as_pods(self, workload: Workload, claimed: Counter[str]) -> None:
        self._free.update(claimed)
        if pods := list(filter(self._inventory.gpus_of, _staying(workload))):
            self._add_work(ObservedWork(workload.id, workload.subject, pods))

    def _warn_of(self, what: str, error: Exception) -> None:
        self._warnings.append(f"{what} cannot be read ({error!r:.200}), so only its GPUs are counted.")

    def _reserve(self, gang: Gang) -> Counter[str]:
        nodes = sum((self._claim(node, gpus) for node, gpus in gang.reserved().items()), Counter[str]())
        if gang.workload.is_applied and (reason := gang.stuck_reason(self._now, self._grace, nodes)):
            self._stuck[gang.workload.id] = reason
        return nodes

    def _add_pending(self, service: ServiceDeployment) -> None:
        """On its own nodes first, then on the emptiest, which the scheduler prefers."""
        holding, gpus = self._holdings[service.settings.name], service.settings.replica_gpus
        for _ in range(service.pending()):
            roomy = [node for node in service.open_nodes() if self._free[node] >= gpus]
            if not roomy:
                return
            holding += self._claim(max(roomy, key=lambda node: (node in holding, self._free[node])), gpus)


def ready_at(workload: Workload, now: Instant) -> Instant:
    """When a suspended workload may start. New pods must not read a checkpoint that old ones are writing."""
    if not workload.is_suspended:
        return 0
    old = [pod for pod in workload.all_pods if is_bound(pod) and is_terminating(pod) and not is_finished(pod)]
    return max([0 if workload.is_settled else now + SETTLING_SECONDS, *map(gone_by, old)])


def _staying(workload: Workload) -> list[Object]:
    return [] if workload.is_suspended and workload.remakes_pods else workload.pods


def _fault_of(workload: Workload, job: JobSpec | None) -> str | None:
    settings = workload.inventory.settings
    if workload.queue is None or is_terminating(workload.obj):
        return None
    if not settings.queue(workload.queue):
        return f"names the queue '{workload.queue}', which is not in queues"
    if job is None and workload.is_suspended and not (workload.fault or workload.is_marked):
        return "asks for no GPU, so gpuplan will not start it; unsuspend it"
    if job and NO_NODE in job.nodes and not workload.fault:
        return "cannot start: no node matches its selector, affinity and tolerations"
    return workload.fault
