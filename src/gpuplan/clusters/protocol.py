"""What gpuplan needs from a cluster manager."""

from collections.abc import Sequence
from typing import Protocol

from gpuplan.domain.snapshot import Action, Snapshot
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, DemandSample


class Cluster(Protocol):
    def observe(self, now: Instant) -> Snapshot: ...

    def ended_since(self, since: Instant) -> Sequence[Attempt]:
        """Attempts that ended from `since` up to the last observation."""

    def demand_since(self, since: Instant) -> Sequence[DemandSample]:
        """Samples that became known from `since` up to the last observation."""

    def apply(self, actions: Sequence[Action]) -> None:
        """Carry out the actions together. One that has already taken effect is skipped."""
