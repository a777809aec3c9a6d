"""What a cycle gives back: its decision, and the state that it hands to the next.

The state names nodes and UTC instants, never GPUs or steps. It is stored, so renaming a field needs an entry
in `gpuplan.storage.cycles.STORED_NAMES`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from gpuplan.config.settings import Settings
from gpuplan.model.forecasts import DemandForecast, Forecasts
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Problem
from gpuplan.model.snapshot import Action, Snapshot, Solver
from gpuplan.model.units import Instant, Ints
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
class Boost:
    """The GPUs that a saturated service is given. If still saturated at `until`, it gets `next_step` more."""

    gpus: int
    until: Instant
    next_step: int


@dataclass(frozen=True, slots=True)
class LostWork:
    """The GPU-hours that stops have lost, as of `time`, beyond their allowed share of the work done."""

    time: Instant = 0.0
    gpu_hours: float = 0.0


@dataclass(frozen=True, slots=True)
class TeamUsage:
    """Each team's decayed GPU-hours as of `time`, and the GPUs that it has held since."""

    time: Instant = 0.0
    gpu_hours: Mapping[str, float] = field(default_factory=dict)
    gpus: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class PlannedStart:
    """A waiting job's place in the plan's order, and when, where and on how many GPUs it is to start.

    `time` is None for a job that is not to start within the week.
    """

    place: int
    time: Instant | None = None
    pool: str = ""
    gpus: int = 0


@dataclass(frozen=True, slots=True)
class StandingPlan:
    """What the latest plan left waiting, which the heuristic follows until the next step.

    The `held` jobs would fit, but the plan chose not to start them in this step. That keeps each pool's
    `idle` GPUs free, and they may have any more that endings free. With no `idle`, they may have none.
    """

    by: Solver = "heuristic"
    starts: Mapping[str, PlannedStart] = field(default_factory=dict)
    held: tuple[str, ...] = ()
    idle: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Progress:
    """The work that a job has kept from its stopped attempts, as run time, and when it was last stopped.

    `seconds_before` is what it had kept before that stop, which stands if the stop never takes effect.
    """

    seconds: float
    stopped: Instant
    stops: int = 1
    seconds_before: float = 0.0


@dataclass(frozen=True, slots=True)
class Proposal:
    """The MILP's answer for the step that begins at `step_start`, from the cluster as it was at `time`.

    `plan` is None unless it beat the heuristic's. `starts`, `stops` and `replicas` are then its step 0, and
    `changes` says in words how that differs. `restarts` has the larger size of each job that is stopped to
    grow. No plan can cost less than `bound`. A solve that failed, or has not answered, has only a `warning`.
    `revision` is its snapshot's.
    """

    time: Instant
    step_start: Instant
    plan: StandingPlan | None = None
    starts: Mapping[str, PlannedStart] = field(default_factory=dict)
    stops: tuple[str, ...] = ()
    restarts: Mapping[str, int] = field(default_factory=dict)
    replicas: Mapping[str, int] = field(default_factory=dict)
    changes: tuple[str, ...] = ()
    heuristic_cost: float | None = None
    cost: float | None = None
    bound: float | None = None
    warning: str | None = None
    revision: int = 0

    @classmethod
    def unanswered(cls, time: Instant, step_start: Instant, why: str) -> "Proposal":
        """`why` completes "The MILP ...", as "is late" does."""
        return cls(time, step_start, warning=f"The MILP {why}, so the heuristic's plan is committed.")

    @property
    def gain(self) -> float:
        """How much less its plan costs than the heuristic's."""
        return (self.heuristic_cost or 0.0) - (self.cost or 0.0)

    @property
    def gap(self) -> float | None:
        """The most by which a better plan could beat this one, as a share of its cost."""
        if self.cost is None or self.bound is None:
            return None
        return max(0.0, self.cost - self.bound) / max(abs(self.cost), abs(self.bound), 1.0)


@dataclass(frozen=True, slots=True)
class Backoff:
    """A job that has failed to start `failures` times is not tried again before `until`."""

    until: Instant
    failures: int
    reason: str


@dataclass(frozen=True, slots=True)
class SchedulerState:
    """All that one cycle hands to the next. `followed` is the `time` of the last proposal taken up.

    `overdue` is like `reservations`, for the ranked queues. Its jobs head their order, and no nodes are held.
    `revision` is that of the last snapshot.
    """

    step_start: Instant | None = None
    swaps_spent: Mapping[str, int] = field(default_factory=dict)
    warming: Mapping[str, Warming] = field(default_factory=dict)
    plan: StandingPlan = field(default_factory=StandingPlan)
    followed: Instant | None = None
    start_estimates: Mapping[str, StartEstimate] = field(default_factory=dict)
    reservations: Mapping[str, Reservation] = field(default_factory=dict)
    records: Mapping[str, ServiceRecord] = field(default_factory=dict)
    usage: TeamUsage = field(default_factory=TeamUsage)
    progress: Mapping[str, Progress] = field(default_factory=dict)
    backoffs: Mapping[str, Backoff] = field(default_factory=dict)
    surges: Mapping[str, Instant] = field(default_factory=dict)
    boosts: Mapping[str, Boost] = field(default_factory=dict)
    lost_work: LostWork = field(default_factory=LostWork)
    overdue: Mapping[str, Reservation] = field(default_factory=dict)
    revision: int = 0


@dataclass(frozen=True, slots=True)
class Drawing:
    """A plan laid out on numbered GPUs for people to see, with the forecasts that it rests on.

    Its step 0 is the cluster as the actions leave it. `run_times` has the P10, median and P90 of each job's
    present or next attempt, in seconds.
    """

    problem: Problem
    plan: Plan
    demand: Mapping[str, DemandForecast]
    floors: Mapping[str, Ints]
    run_times: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Decision:
    """What a policy decided. Each of gpuplan's own actions says who decided it, and why.

    `order` has the waiting jobs of the queues that are steered by priority, with the first to start first.
    """

    actions: tuple[Action, ...]
    state: SchedulerState
    drawing: Drawing | None = None
    warnings: tuple[str, ...] = ()
    order: tuple[str, ...] = ()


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
