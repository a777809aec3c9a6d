"""Moving replicas out of a job's way.

The scheduler gives a new replica the node that it likes best, which is often the very one being emptied. So
the new replicas are asked for only once the job's pods have their nodes. A service that also grows does not
wait. A move is finished even after a pause or a switch to shadow mode. If gpuplan stops meanwhile, the
service is short until gpuplan runs again or the cluster is released.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from gpuplan.integrations.interface import Documents
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.gang import gang_of
from gpuplan.integrations.kubernetes.objects import UNREADABLE
from gpuplan.integrations.kubernetes.services import services_of
from gpuplan.integrations.kubernetes.services.interface import Service
from gpuplan.integrations.kubernetes.services.scaling import Resize
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.model.units import MINUTE, Instant

DOCUMENT = "replica moves"
# Twice a pod's default grace period. The service is short meanwhile, so it waits no longer.
LONGEST_WAIT = MINUTE


class Move(NamedTuple):
    """A service with `left` replicas, which gets `replicas` when these jobs have nodes, or at `deadline`."""

    left: int
    replicas: int
    job_ids: Sequence[str]
    deadline: Instant


class Moves:
    """The moves that are `under_way`, by service.

    They are kept in the journal, and not noted on the jobs, since a job's owner could then scale a service.
    """

    def __init__(self, journal: Documents | None, may_wait: bool) -> None:
        stored = (journal and journal.get(DOCUMENT)) or {}
        self.under_way = {name: Move(**move) for name, move in stored.items()}
        self._journal, self._may_wait = journal, may_wait

    def owed(self, service: Service) -> int:
        """The replicas that it has yet to get back. It is owed none if someone has scaled it since."""
        move = self.under_way.get(service.settings.name)
        return move.replicas - move.left if move and move.left == service.asked else 0

    def put_off(self, resizes: Iterable[Resize], started: Sequence[str], now: Instant) -> Collection[str]:
        """Have new replicas that only replace old ones wait for these jobs. Returns the services that wait.

        A resize during a move takes over that move's jobs and its deadline.
        """
        moves = dict(self.under_way)
        for before, left, replicas in resizes:
            earlier = moves.pop(before.settings.name, None)
            move = Move(left, replicas, started, now + LONGEST_WAIT)
            if (owed := self.owed(before)) and earlier:
                move = Move(left, replicas, [*earlier.job_ids, *started], earlier.deadline)
            if self._may_wait and move.job_ids and left < replicas <= before.asked + owed:
                moves[before.settings.name] = move
        self._store(moves)
        return self.under_way.keys()

    def finish(self, api: KubernetesApi, workloads: Workloads, now: Instant) -> list[str]:
        """GpuRequest for the replicas that need wait no longer. Returns warnings."""
        moves, warnings = {}, []
        for service in filter(self.owed, services_of(workloads.inventory)[0]):
            move = self.under_way[name := service.settings.name]
            if now < move.deadline and any(_lacks_nodes(workloads, job_id) for job_id in move.job_ids):
                moves[name] = move
                continue
            try:
                service.scale(api, move.replicas)
            except RejectedError as error:
                moves[name] = move
                warnings.append(f"Service {name} could not be given back its moved replicas: {error}")
        self._store(moves)
        return warnings

    def _store(self, moves: dict[str, Move]) -> None:
        if self._journal and moves != self.under_way:
            self._journal.put(DOCUMENT, {name: move._asdict() for name, move in moves.items()})
            self.under_way = moves


def _lacks_nodes(workloads: Workloads, job_id: str) -> bool:
    try:
        return bool((workload := workloads.get(job_id)) and (gang := gang_of(workload)) and gang.reserved())
    except UNREADABLE:  # The snapshot warns of it.
        return False
