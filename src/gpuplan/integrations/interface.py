"""What gpuplan needs from a cluster, and from each system that a real one is made of.

Any call to an outside system has a time limit, and raises `OutageError` if it fails as a whole.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, runtime_checkable

from gpuplan.model.cluster import Maintenance
from gpuplan.model.gpu_units import WHOLE, GpuUnit
from gpuplan.model.jobs import Attempt
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import Action, Refusal, Snapshot
from gpuplan.model.units import Instant


@dataclass(frozen=True, slots=True)
class ClusterRecords:
    """What is new for the history. `marks` says up to when each source has now been read."""

    ended: Sequence[Attempt] = ()
    demand: Sequence[DemandSample] = ()
    marks: Mapping[str, Instant] = field(default_factory=dict)
    warnings: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class ReleaseResult:
    """A sentence for each job or service that was handed back, and for each that could not be."""

    done: Sequence[str] = ()
    failed: Sequence[str] = ()
    left: Sequence[str] = ()
    """A sentence for each job that seems to wait for gpuplan, but is not gpuplan's to let go."""


@dataclass(frozen=True, slots=True)
class SteeringResult:
    """By job, what was done to it: `rank`, `leave` to the manager, or `hold` again. And what could not be.

    It `is_unfinished` if more could be done in a few seconds, with no event to say so.
    """

    done: Mapping[str, str] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    is_unfinished: bool = False


class Cluster(Protocol):
    """A real or simulated cluster, as the controller sees it."""

    def observe(self, now: Instant) -> Snapshot: ...

    def records(self, marks: Mapping[str, Instant]) -> ClusterRecords:
        """What happened from each source's mark up to the last observation, apart from Slurm's accounting."""

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        """Carry out the actions in order. One that has already taken effect is skipped."""


@runtime_checkable
class Steerable(Protocol):
    """A cluster or a manager that has more to be told after a cycle than its actions."""

    def steer(
        self, order: Sequence[str], explain: Callable[[str], str], kept: Collection[str] = ()
    ) -> SteeringResult:
        """Have it start ranked queues' jobs in this order, and tell each held job's owner why it waits.

        The `kept` jobs may not start yet, so they are not left to the manager either.
        """


@runtime_checkable
class Closable(Protocol):
    """A cluster or a manager that can close nodes to all work, whoever submits it."""

    def close_nodes(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> None:
        """Close nodes for the wanted windows, and open those of the withdrawn. Repeating it is harmless."""

    def observe_if_closed(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> Snapshot:
        """What it would observe after `close_nodes`. It changes nothing."""


@runtime_checkable
class Watchable(Protocol):
    """A cluster or a manager that says when it has changed, as Kubernetes does."""

    def wait(self, least: float, most: float) -> None:
        """Wait for `least` seconds, and then until something changes, but no longer than `most` in all."""

    def close(self) -> None:
        """Stop watching."""


class Documents(Protocol):
    """Small JSON documents by name, which every process of an installation sees. The journal has them."""

    def get(self, name: str) -> Any: ...

    def put(self, name: str, content: Any) -> None: ...


class ClusterManager(Closable, Protocol):
    """Slurm or Kubernetes. What it must remember, it writes on the cluster or in the journal."""

    def observe(self, now: Instant) -> Snapshot:
        """Its own pools' nodes and work. No GPU is counted twice, and no node holds more than it has."""

    def ended_since(self, since: Instant, until: Instant = math.inf) -> Sequence[Attempt]:
        """The attempts that ended in that span."""

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        """It refuses to touch a queue or a service for which applying is not switched on."""

    def release(self) -> ReleaseResult:
        """Let every held job go, and return every service to its peak."""


@dataclass(frozen=True, slots=True)
class FoundNode:
    """A machine's GPUs of one `unit`, as its manager reports them.

    `resource` and `share` are given where a pool would have to be told them.
    """

    name: str
    gpus: int
    gpu_type: str | None = None
    cpus: float | None = None
    memory_gb: float | None = None
    unit: GpuUnit = WHOLE
    resource: str | None = None
    share: float | None = None
    spot: bool = False


@dataclass(frozen=True, slots=True)
class FoundService:
    """An object of a `kind` that can serve, as `namespace/name`, and its nodes. Only pods with GPUs count."""

    deployment: str
    replica_gpus: int
    replicas: int
    nodes: Sequence[str] = ()
    model: str | None = None
    kind: str = "Deployment"
    pods_per_replica: int = 1


@dataclass(frozen=True, slots=True)
class Discovery:
    """What `gpuplan init` finds on a manager. `owners` are accounts or namespaces."""

    nodes: Sequence[FoundNode]
    queues: Sequence[str] = ()
    owners: Sequence[str] = ()
    services: Sequence[FoundService] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The outcome of one check. Any but "ok" says how to fix it."""

    level: Literal["ok", "warning", "error"]
    what: str
    fix: str = ""
