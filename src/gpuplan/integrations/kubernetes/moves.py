"""Moving replicas out of a job's way.

The scheduler gives a new replica the node that it likes best, which is often the very one being emptied. So
the new replicas are asked for only once the old ones have gone, and the job's pods have their nodes.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.integrations.kubernetes.gang import gang_of
from gpuplan.integrations.kubernetes.services import find
from gpuplan.integrations.kubernetes.services.scaling import Resize
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.model.units import MINUTE, Instant

# Twice a pod's default grace period. The service is short meanwhile, so it waits no longer.
LONGEST_WAIT = MINUTE


class Move(NamedTuple):
    """A resize whose new replicas wait for these jobs, at most `until` then."""

    resize: Resize
    job_ids: Sequence[str]
    until: Instant


class Moves:
    """The moves that are under way, by service.

    They are kept in memory, since a job's owner could forge a note on the job. If they are lost, the next
    cycle sees that the service is short.
    """

    def __init__(self, api: KubernetesApi) -> None:
        self._api, self._moves = api, dict[str, Move]()

    @property
    def owed(self) -> dict[str, int]:
        """How many replicas each service has yet to be given back."""
        return {name: move.resize.replicas - move.resize.left for name, move in self._moves.items()}

    def begin(self, resize: Resize, job_ids: Sequence[str], now: Instant) -> None:
        self._moves[resize.service.settings.name] = Move(resize, job_ids, now + LONGEST_WAIT)

    def forget(self, service: str) -> None:
        self._moves.pop(service, None)

    def finish(self, workloads: Workloads, now: Instant) -> list[str]:
        """Ask for the replicas that need wait no longer. Returns warnings."""
        warnings = []
        for name, (resize, job_ids, until) in list(self._moves.items()):
            service = find(resize.service.settings, workloads.inventory)
            if isinstance(service, str) or service.asked != resize.left:  # Someone else has scaled it since.
                self.forget(name)
            elif now >= until or not waiting_for(resize, workloads, job_ids):
                try:
                    service.scale(self._api, resize.replicas)
                    self.forget(name)
                except RejectedError as error:
                    warnings.append(f"Service {name} could not be given back its moved replicas: {error}")
        return warnings


def waiting_for(resize: Resize, workloads: Workloads, job_ids: Iterable[str]) -> list[str]:
    """Those of these jobs that are started on a node which its replicas move from, and lack their nodes."""
    gangs = filter(None, map(gang_of, filter(None, map(workloads.get, job_ids))))
    return [g.workload.id for g in gangs if not (g.has_nodes or resize.moved_from.isdisjoint(g.run.nodes))]
