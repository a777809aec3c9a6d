"""Competing with pods that gpuplan does not manage, by the priorities of the cluster manager.

Freed GPUs go to whichever pending pod the manager likes best. So nothing is given up for a job or a service
unless that outranks the pods which would fit there, and so can preempt them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import PendingPod, Snapshot
from gpuplan.model.wording import listed


class Contention:
    """Who outranks whom in one snapshot. A pending pod is a *rival* of all that do not outrank it."""

    def __init__(self, snapshot: Snapshot) -> None:
        # In shadow mode, the pods of the very jobs that are being planned are pending.
        planned = {job.id for job in snapshot.waiting if job.managed} if snapshot.pending else ()
        self._snapshot, self._pods = snapshot, [pod for pod in snapshot.pending if pod.owner not in planned]
        self._unplaced = [pod for pod in self._pods if pod.bound_for is None]

    def about_to_be_taken(self) -> Counter[str]:
        """The free GPUs that pending pods fit on."""
        taken = Counter[str]()
        for pod in self._pods:
            if pod.bound_for:
                taken[pod.bound_for] += pod.gpus
        return taken

    def priority_of(self, job: JobSpec) -> int:
        return self._snapshot.priorities.get(job.id, 0)

    def rivals_of_job(self, job: JobSpec) -> list[PendingPod]:
        return self._unplaced and [pod for pod in self._unplaced if pod.priority >= self.priority_of(job)]

    def rivals_of_service(self, name: str) -> list[PendingPod]:
        if not (self._unplaced and (state := self._snapshot.services.get(name))):
            return []
        return [pod for pod in self._unplaced if pod.priority >= state.preempts_below and pod.owner != name]

    def yielding_to(self, name: str) -> list[Attempt]:
        """The attempts whose GPUs the service may have without a stop. Those that are over come first.

        A pending pod that is bound for a node counts as one, since it is as good as running.
        """
        if not ((state := self._snapshot.services.get(name)) and (state.yielding or self._pods)):
            return []
        now = self._snapshot.time
        found = [
            Attempt(JobSpec(_id_of(pod), pod.gpus, submitted=now), now, {pod.bound_for: pod.gpus})
            for pod in self._pods
            if pod.bound_for and pod.priority < state.preempts_below and pod.owner != name
        ]
        found += (a for a in self._snapshot.running if a.job.id in state.yielding)
        return sorted(found, key=lambda attempt: not attempt.terminating)

    def pending_after(self, reclaimed: Counter[tuple[str, str]]) -> list[PendingPod]:
        """The pending pods, of which those that have lost their GPUs are bound for no node."""
        return [
            replace(pod, bound_for=None) if pod.bound_for and reclaimed[_id_of(pod), pod.bound_for] else pod
            for pod in self._snapshot.pending
        ]

    def slipped_past(self, job: JobSpec) -> tuple[list[Attempt], set[str]]:
        """The pods that it outranks and that bypassed the queue while it waited, and where it may preempt.

        That is on those of their nodes where the manager could choose no other victim.
        """
        snapshot, priority = self._snapshot, self.priority_of(job)
        if job.id not in snapshot.priorities:
            return [], set()
        slipped, nodes, unsafe = [], set[str](), set[str]()
        for attempt in snapshot.running:
            if attempt.terminating or self.priority_of(attempt.job) >= priority:
                continue
            if attempt.job.managed or attempt.job.queue or attempt.started < job.ready:
                unsafe.update(attempt.nodes)
            else:
                slipped.append(attempt)
                nodes.update(attempt.nodes)
        lower = (snapshot.holdings[name] for name, s in snapshot.services.items() if s.priority < priority)
        return slipped, nodes.difference(unsafe, *lower)

    def endangers(self, name: str, attempts: Iterable[Attempt], nodes: Collection[str]) -> bool:
        """Whether a pending replica might preempt one of these, or another service, on these nodes."""
        services, holdings = self._snapshot.services, self._snapshot.holdings
        if not (state := services.get(name)):
            return False
        lower = [holdings[other] for other in services if services[other].priority < state.priority]
        lower += (
            attempt.nodes
            for attempt in attempts
            if not (attempt.terminating or attempt.job.id in state.yielding)
            and self.priority_of(attempt.job) < state.priority
        )
        return any(node in nodes for held in lower for node in held)


def left_by(rivals: Iterable[PendingPod], node: str, gpus: int) -> int:
    """What the rivals leave of that many GPUs of a node."""
    for pod in rivals:
        if pod.gpus <= gpus and node in pod.nodes:
            gpus -= pod.gpus
    return gpus


def contention_warnings(
    snapshot: Snapshot, short: Iterable[tuple[str, Collection[str]]], jobs: Iterable[JobSpec]
) -> Iterator[str]:
    """For the services that are `short` of their floors, each with its pool's nodes, and for waiting jobs."""
    contention = Contention(snapshot)
    for name, nodes in short:
        if rivals := _on(nodes, contention.rivals_of_service(name)):
            yield (
                f"No job is stopped for service {name} where pending pods would take the GPUs: "
                f"{listed(rivals)}. Give it the priority class gpuplan-serving, and queued jobs gpuplan-job."
            )
    held_up, pods = list[str](), dict[str, None]()
    for job in jobs:
        if its_rivals := contention.rivals_of_job(job):
            nodes = job.nodes or [node.name for node in snapshot.nodes if job.may_use(node.pool)]
            if rivals := _on(nodes, its_rivals):
                held_up.append(job.id)
                pods |= dict.fromkeys(rivals)
    if held_up:
        yield (
            f"No service is shrunk and no job is stopped for {listed(held_up)} where pending pods would take "
            f"the GPUs: {listed(pods)}. Give queued jobs the priority class gpuplan-job."
        )


def _id_of(pod: PendingPod) -> str:
    """A pod may have the name of a job, but no job's id has a space."""
    return f"pod {pod.name}"


def _on(nodes: Collection[str], pods: Sequence[PendingPod]) -> list[str]:
    return [pod.name for pod in pods if not pod.nodes.isdisjoint(nodes)]
