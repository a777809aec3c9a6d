"""What a cycle gives back: its decision, and the state that it hands to the next.

The state names nodes and UTC instants, never GPUs or steps. It is stored, so renaming a field needs an entry
in `gpuplan.storage.journal.STORED_NAMES`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.jobs import GpusByNode
from gpuplan.model.plan import Plan, Proposal
from gpuplan.model.problem import Problem
from gpuplan.model.snapshot import Action, Snapshot
from gpuplan.model.units import Instant
from gpuplan.scheduler.parameters import SchedulerParameters


@dataclass(frozen=True, slots=True)
class StartEstimate:
    """The range in which a waiting job is expected to start."""

    earliest: Instant
    latest: Instant


@dataclass(frozen=True, slots=True)
class Reservation:
    """Nodes that are being emptied for an overdue job, and when they should be empty."""

    job_id: str
    nodes: tuple[str, ...]
    due: Instant


@dataclass(frozen=True, slots=True)
class ServiceRecord:
    """How well a service has been served so far.

    `debt` is the shortfall beyond its target so far, in days' worth of the shortfall that it allows.
    """

    mean_demand: float = 0.0
    steps_seen: int = 0
    debt: float = 0.0


@dataclass(frozen=True, slots=True)
class Warming:
    """GPUs that a service has gained, the last of which will serve from `until`."""

    gpus: int
    until: Instant


@dataclass(frozen=True, slots=True)
class TeamUsage:
    """Each team's decayed GPU-hours as of `time`, and the GPUs that it has held since."""

    time: Instant = 0.0
    gpu_hours: Mapping[str, float] = field(default_factory=dict)
    gpus: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Booking:
    """Where and when the latest plan runs a job. Its edges are those of steps."""

    start: Instant
    end: Instant
    nodes: tuple[str, ...]
    gpus: int


@dataclass(frozen=True, slots=True)
class Route:
    """What the latest plan gives a service in its next step, and the floors that it assumed from then."""

    nodes: GpusByNode
    floors: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Backoff:
    """A job that has failed to start `failures` times is not tried again before `until`."""

    until: Instant
    failures: int
    reason: str


@dataclass(frozen=True, slots=True)
class SchedulerState:
    """All that one cycle hands to the next.

    `bookings` has the latest plan's jobs, with None for those left waiting, until something is new.
    """

    step_start: Instant | None = None
    swaps_spent: Mapping[str, int] = field(default_factory=dict)
    warming: Mapping[str, Warming] = field(default_factory=dict)
    standing: Proposal = field(default_factory=Proposal)
    start_estimates: Mapping[str, StartEstimate] = field(default_factory=dict)
    reservations: Mapping[str, Reservation] = field(default_factory=dict)
    records: Mapping[str, ServiceRecord] = field(default_factory=dict)
    usage: TeamUsage = field(default_factory=TeamUsage)
    bookings: Mapping[str, Booking | None] = field(default_factory=dict)
    routes: Mapping[str, Route] = field(default_factory=dict)
    backoffs: Mapping[str, Backoff] = field(default_factory=dict)
    surges: Mapping[str, Instant] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Decision:
    """What a policy decided.

    Where there is a plan, its step 0 is the cluster as the actions leave it.
    """

    actions: tuple[Action, ...]
    state: SchedulerState
    problem: Problem | None = None
    plan: Plan | None = None
    warnings: tuple[str, ...] = ()


class Policy(Protocol):
    """The signature that the cycle and the baselines share."""

    def __call__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        *,
        parameters: SchedulerParameters,
    ) -> Decision: ...
