"""What gpuplan needs from a cluster, and from each system that a real one is made of.

Any call to an outside system has a time limit, and raises `OutageError` if it fails as a whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gpuplan.domain.snapshot import Action, Refusal, Snapshot
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt, DemandSample


@dataclass(frozen=True, slots=True)
class Records:
    """What is new for the history. `marks` says up to when each source has now been read."""

    ended: Sequence[Attempt] = ()
    demand: Sequence[DemandSample] = ()
    marks: Mapping[str, Instant] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Released:
    """A sentence for each job or service that was handed back, and for each that could not be."""

    done: Sequence[str] = ()
    failed: Sequence[str] = ()


class Cluster(Protocol):
    def observe(self, now: Instant) -> Snapshot: ...

    def records(self, marks: Mapping[str, Instant]) -> Records:
        """From each source's mark up to the last observation."""

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        """Carry out the actions in order. One that has already taken effect is skipped."""


class Manager(Protocol):
    """Slurm or Kubernetes. It keeps no state of its own: what it must remember, it writes on the cluster."""

    def observe(self, now: Instant) -> Snapshot:
        """Its own pools' nodes and work. No GPU is counted twice, and no node holds more than it has."""

    def ended_since(self, since: Instant) -> Sequence[Attempt]: ...

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        """It refuses to touch a queue or a service for which applying is not switched on."""

    def release(self) -> Released:
        """Let every held job go, and return every service to its peak."""
