"""Moving replicas out of a job's way.

The scheduler gives a new replica the node that it likes best, which is often the very one being emptied. So
the new replicas are asked for only once the job's pods have their nodes.
"""

from collections.abc import Sequence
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
    """The moves that are under way, by service. With no `journal`, no replica is ever put off.

    They are not noted on the jobs, since a job's owner could then scale a service.
    """

    def __init__(self, journal: Documents | None = None) -> None:
        stored = (journal and journal.get(DOCUMENT)) or {}
        self._journal, self._moves = journal, {name: Move(**move) for name, move in stored.items()}

    def __bool__(self) -> bool:
        return bool(self._moves)

    def owed(self, service: Service) -> int:
        """The replicas that it has yet to get back. It is owed none if someone has scaled it since."""
        move = self._moves.get(service.settings.name)
        return move.replicas - move.left if move and move.left == service.asked else 0

    def put_off(self, resize: Resize, started: Sequence[str], now: Instant) -> bool:
        """Have its new replicas wait for these jobs, if they only replace old ones. Returns whether they do.

        A resize during a move takes over that move's jobs and its deadline.
        """
        service, left, replicas = resize
        name, owed = service.settings.name, self.owed(service)
        move = Move(left, replicas, started, now + LONGEST_WAIT)
        if owed:
            earlier = self._moves[name]
            move = Move(left, replicas, [*earlier.job_ids, *started], earlier.deadline)
        waits = bool(self._journal and move.job_ids) and left < replicas <= service.asked + owed
        self._store(name, move if waits else None)
        return waits

    def finish(self, api: KubernetesApi, workloads: Workloads, now: Instant) -> list[str]:
        """Ask for the replicas that need wait no longer. Returns warnings."""
        services, warnings = {s.settings.name: s for s in services_of(workloads.inventory)[0]}, []
        for name, move in list(self._moves.items()):
            if not ((service := services.get(name)) and service.settings.apply and self.owed(service)):
                self._store(name, None)
            elif now >= move.deadline or not any(_lacks_nodes(workloads, each) for each in move.job_ids):
                try:
                    service.scale(api, move.replicas)
                    self._store(name, None)
                except RejectedError as error:
                    warnings.append(f"Service {name} could not be given back its moved replicas: {error}")
        return warnings

    def _store(self, name: str, move: Move | None) -> None:
        moves = {other: each for other, each in (self._moves | {name: move}).items() if each}
        if self._journal and moves != self._moves:
            self._journal.put(DOCUMENT, {other: each._asdict() for other, each in moves.items()})
            self._moves = moves


def _lacks_nodes(workloads: Workloads, job_id: str) -> bool:
    try:
        return bool((workload := workloads.get(job_id)) and (gang := gang_of(workload)) and gang.reserved())
    except UNREADABLE:  # The snapshot warns of it.
        return False
