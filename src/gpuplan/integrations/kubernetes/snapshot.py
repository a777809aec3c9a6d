"""Building the `Snapshot` of Kubernetes: who holds each GPU, and who waits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter

from gpuplan.integrations.kubernetes.attempts import attempt, attempts_of
from gpuplan.integrations.kubernetes.free_gpus import Bypasser, FreeGpus
from gpuplan.integrations.kubernetes.gang import Gang, gang_of
from gpuplan.integrations.kubernetes.holdings import ServiceReplicas
from gpuplan.integrations.kubernetes.job_specs import NO_NODE, spec_of, spec_of_observed
from gpuplan.integrations.kubernetes.moves import Moves
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    gone_by,
    is_bound,
    is_finished,
    is_terminating,
    priority_of,
    uid_of,
)
from gpuplan.integrations.kubernetes.observed import REPLICATED, ObservedWork, alone, observed_work, spans_of
from gpuplan.integrations.kubernetes.pending import pending_pods
from gpuplan.integrations.kubernetes.priorities import Priorities
from gpuplan.integrations.kubernetes.recorded_attempts import open_attempt, recorded_attempts
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.services import services_of
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Workload
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import PendingPod, ServiceState, Snapshot
from gpuplan.model.units import Instant

# A workload that its operator is still suspending is looked at again after this long.
SETTLING_SECONDS = 10
# A service stops waiting for a terminating pod this long after the end of its grace period.
OVERDUE_SECONDS = 60


class KubernetesSnapshotBuilder:
    """Gives each GPU in an inventory to one owner.

    Owners take GPUs in order, each from what is left: pods that stay, pods of jobs that were told to start,
    replicas that are asked for, and terminating pods. So a GPU that is changing hands is its next owner's.
    That includes the GPUs of pods that bypass the queue, once a pod that outranks them is due to have them.

    `room` is what a job could be given: GPUs that are free, or whose pods are terminating.
    """

    def __init__(self, workloads: Workloads, now: Instant, grace: float, moves: Moves | None = None) -> None:
        inventory = self._inventory = workloads.inventory
        self._now, self._grace = now, grace
        self._free_gpus, self._priorities = FreeGpus(inventory), Priorities(inventory)
        self._waiting: list[JobSpec] = []
        self._running: list[Attempt] = []
        self._stuck: dict[str, str] = {}
        self._faults: dict[str, str] = {}
        self._priority_of: dict[str, int] = {}
        services, warnings = services_of(inventory)
        self._warnings = [*inventory.nodes.warnings, *warnings]
        jobs = self._jobs = workloads.unfinished()
        held = {job.id: self._free_gpus.take_for(_staying(job)) for job in jobs}
        self._holdings = [
            ServiceReplicas(s, self._free_gpus, moves.owed(s) if moves else 0) for s in services
        ]

        surplus = {uid_of(pod) for service in services for pod in service.surplus()}
        owned = {uid_of(pod) for job in jobs for pod in _staying(job)}
        owned |= {uid_of(pod) for holding in self._holdings for pod in holding.pods}
        owned |= {uid_of(pod) for service in services for pod in service.pods if not is_bound(pod)}
        others = [pod for pod in inventory.gpu_pods if uid_of(pod) not in owned]
        # The pods of a workload that is suspended or over are about to be deleted.
        leaving = surplus | {uid_of(pod) for workload in workloads for pod in workload.all_pods}
        leaving |= {uid_of(pod) for pod in others if is_terminating(pod)}
        self._observed = [pod for pod in others if uid_of(pod) not in leaving]

        self._add_observed(self._observed)
        left_behind = {uid_of(pod) for workload in workloads for pod in self._add_left_behind(workload)}
        for job in jobs:
            if held[job.id]:
                self._note_priority(job.id, job.pods, held[job.id], _is_in_a_queue(job))
        # These are most of a long queue, and `room` does not depend on them, so `snapshot` adds them.
        self._queued = {job.id: job for job in jobs if not (_staying(job) or open_attempt(job.obj))}
        self._add_workloads((job, held[job.id]) for job in jobs if job.id not in self._queued)
        self.room = dict(self._free_gpus.free)
        self._partial = {holding: self._add_pending(holding) for holding in self._holdings}
        self._going: set[str] = set()
        for pod in others:
            if uid_of(pod) in leaving and is_bound(pod) and uid_of(pod) not in left_behind:
                self._add_work(work := alone(pod), terminating=True)
                is_in_time = is_terminating(pod) and now < gone_by(pod) + OVERDUE_SECONDS
                # A surplus replica may stay for long, as when its autoscaler has yet to act.
                if is_in_time or not (is_terminating(pod) or uid_of(pod) in surplus):
                    self._going.add(work.id)

    def snapshot(self) -> Snapshot:
        self._add_workloads((self._queued.pop(job_id), Counter()) for job_id in list(self._queued))
        inventory, running = self._inventory, self._free_gpus.after_preemption(self._running)
        beside = [pod for pod in inventory.items(PODS) if not (is_finished(pod) or inventory.gpus_of(pod))]
        beside += (pod for holding in self._holdings for pod in holding.service.placed_pods)
        priorities, pending = dict(self._priority_of), self._pending()
        if pending or self._free_gpus.bypassers:
            ours = {job.id for job in self._waiting if job.managed}
            priorities |= {j.id: self._priorities.of_workload(j) for j in self._jobs if j.id in ours}
        return Snapshot(
            self._now,
            inventory.nodes.left_beside(beside),
            sorted(self._waiting, key=attrgetter("submitted", "id")),
            running,
            {holding.service.settings.name: holding.nodes for holding in self._holdings},
            stuck=self._stuck,
            warnings=self._warnings,
            unplanned=self._faults,
            interrupted=inventory.nodes.interrupted,
            services={h.service.settings.name: self._state_of(h, running) for h in self._holdings},
            pending=pending,
            priorities={job_id: priority for job_id, priority in priorities.items() if priority},
        )

    def preemptible_by(self, workload: Workload) -> Counter[str]:
        """The GPUs of the pods that bypass the queue, as far as this workload's pods would preempt them."""
        if not self._free_gpus.bypassers:
            return Counter()
        return self._free_gpus.preemptible(self._priorities.of_workload(workload))

    def _note_priority(self, job_id: str, pods: Iterable[Object], nodes: Counter[str], is_ours: bool) -> None:
        priorities = (priority_of(pod) for pod in pods if self._inventory.gpus_of(pod))
        self._priority_of[job_id] = priority = max(priorities, default=0)
        if not is_ours:
            self._free_gpus.bypassers[job_id] = Bypasser(priority, nodes.copy())

    def _state_of(self, holding: ServiceReplicas, running: Sequence[Attempt]) -> ServiceState:
        """The service's state, with the pods that its new replicas may preempt.

        The scheduler preempts the lowest priority first, and knows nothing else of what must be spared. So
        those are only the pods below every job that cannot be stopped, and below every other service.
        """
        service, bypassers, settings = holding.service, self._free_gpus.bypassers, self._inventory.settings
        nodes, priority = set(service.open_nodes), self._priorities.preempts_below(service.gpu_specs)
        spared = [
            self._priority_of.get(a.job.id, 0)
            for a in running
            if not (a.terminating or a.job.id in bypassers or a.job.id in self._partial[holding])
            and not (a.job.queue in settings.applied_queues and settings.may_stop(a.job))
            and not nodes.isdisjoint(a.nodes)
        ]
        sharing = (other.service for other in self._holdings if not nodes.isdisjoint(other.nodes))
        below = min([priority, *spared, *(self._priorities.of(other.gpu_specs[0]) for other in sharing)])
        outranked = [job_id for job_id, each in bypassers.items() if each.priority < below]
        return holding.state(priority, below, [*self._going, *outranked, *self._partial[holding]])

    def _pending(self) -> list[PendingPod]:
        """Pods that will start without gpuplan, such as a shadow service's replicas that have no room."""
        pods, owners = list(self._observed), dict[str, str]()
        for job in self._jobs:
            if (unbound := [pod for pod in _staying(job) if not is_bound(pod)]) and not gang_of(job):
                pods += filter(self._inventory.gpus_of, unbound)
                owners |= dict.fromkeys(map(uid_of, unbound), job.id)
        for holding in self._holdings:
            if not (service := holding.service).settings.apply:
                pods += (unbound := [p for p in service.pods if not is_bound(p)][: holding.pods_without_room])
                owners |= dict.fromkeys(map(uid_of, unbound), service.settings.name)
        return list(pending_pods(self._inventory, pods, owners, self._free_gpus.free))

    def _add_observed(self, pods: list[Object]) -> None:
        """Add the pods of no workload. Finished pods of the same job still say when it began."""
        inventory = self._inventory
        finished = [
            pod for pod in inventory.items(PODS) if pods and is_finished(pod) and inventory.gpus_of(pod)
        ]
        for work in observed_work([*pods, *finished], inventory):
            if work.unfinished:
                self._add_work(work)

    def _add_left_behind(self, workload: Workload) -> list[Object]:
        """The pods that still hold GPUs long after its end, as Ray's may. Nobody can count on those GPUs."""
        ending = workload.ending() if workload.has_ended and workload.pods else None
        if not ending or self._now < ending.time + OVERDUE_SECONDS:
            return []
        pods = [pod for pod in workload.pods if is_bound(pod) and self._inventory.gpus_of(pod)]
        for pod in pods:
            self._add_work(alone(pod), terminating=True)
        if pods:
            self._warnings.append(f"{workload} has ended, but its pods still hold GPUs; delete it.")
        return pods

    def _add_work(self, work: ObservedWork, terminating: bool = False, is_ours: bool = False) -> None:
        nodes, pod = self._free_gpus.take_for(work.unfinished), work.pods[0]
        try:
            job = spec_of_observed(work, self._inventory)
        except UNREADABLE as error:
            self._warn_of(work.id, error)
            job = JobSpec(
                work.id, max(nodes.total(), 1), submitted=self._now, manager="kubernetes", managed=False
            )
        if nodes:
            self._note_priority(work.id, work.unfinished, nodes, is_ours or terminating)
            if is_terminating(pod):
                job = replace(job, limit_seconds=max(gone_by(pod) - work.started, 1))
            running = attempt(job, work.started, dict(nodes), spans=spans_of(work.pods, self._inventory))
            self._running.append(replace(running, terminating=terminating))
        elif not (
            any(map(is_bound, work.unfinished)) or NO_NODE in job.nodes or work.owner["kind"] in REPLICATED
        ):
            self._waiting.append(job)

    def _add_workloads(self, holders: Iterable[tuple[Workload, Counter[str]]]) -> None:
        for workload, nodes in holders:
            try:
                self._add_workload(workload, nodes)
            except UNREADABLE as error:
                self._warn_of(str(workload), error)
                self._add_as_pods(workload, nodes)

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

    def _add_as_pods(self, workload: Workload, taken: Counter[str]) -> None:
        self._free_gpus.free.update(taken)
        if pods := list(filter(self._inventory.gpus_of, _staying(workload))):
            self._add_work(
                ObservedWork(workload.id, workload.subject, pods), is_ours=_is_in_a_queue(workload)
            )

    def _warn_of(self, what: str, error: Exception) -> None:
        self._warnings.append(f"{what} cannot be read ({error!r:.200}), so only its GPUs are counted.")

    def _reserve(self, gang: Gang) -> Counter[str]:
        nodes, priority = Counter[str](), None
        if reserved := gang.reserved():
            priority = self._priority_of[gang.workload.id] = self._priorities.of_workload(gang.workload)
        for node, gpus in reserved.items():
            nodes += self._free_gpus.take(node, gpus, priority)
        if gang.workload.is_applied and (reason := gang.stuck_reason(self._now, self._grace, nodes)):
            self._stuck[gang.workload.id] = reason
        return nodes

    def _add_pending(self, holding: ServiceReplicas) -> list[str]:
        """Find room for pending replicas. Returns the ids under which the pods of partial replicas run."""
        holding.place_pending(self._priorities.preempts_below(holding.service.gpu_specs))
        partial = [alone(pod) for replica in holding.give_up_partial() for pod in replica]
        for work in partial:
            self._add_work(work, is_ours=True)
        return [work.id for work in partial]


def ready_at(workload: Workload, now: Instant) -> Instant:
    """When a suspended workload may start. New pods must not read a checkpoint that old ones are writing."""
    if not workload.is_suspended:
        return 0
    old = [pod for pod in workload.all_pods if is_bound(pod) and is_terminating(pod) and not is_finished(pod)]
    return max([0 if workload.is_settled else now + SETTLING_SECONDS, *map(gone_by, old)])


def _is_in_a_queue(workload: Workload) -> bool:
    return bool(workload.inventory.settings.queue(workload.queue or "") or recorded_attempts(workload.obj))


def _staying(workload: Workload) -> list[Object]:
    return [] if workload.is_suspended and workload.remakes_pods else workload.pods


def _fault_of(workload: Workload, job: JobSpec | None) -> str | None:
    settings = workload.inventory.settings
    if workload.queue is None or is_terminating(workload.obj):
        return None
    if not settings.queue(workload.queue):
        return f"names the queue '{workload.queue}', which is not in queues"
    if job is None and workload.is_suspended and not (workload.fault or workload.depends_on_gpuplan):
        return "asks for no GPU, so gpuplan will not start it; unsuspend it"
    if job and NO_NODE in job.nodes and not workload.fault:
        return "cannot start: no node matches its selector, affinity and tolerations"
    return workload.fault
