"""A cluster at one instant, and what can be done to it. Both count GPUs by node; neither names them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from gpuplan.model.cluster import Maintenance, Node
from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.units import Instant


@dataclass(frozen=True, slots=True)
class ServiceUsage:
    """How a service fared in the latest step whose demand is known, in GPUs.

    `wanted` and `unmet` are means, and leave out demand above its `max_gpus`, which no plan could serve.
    """

    wanted: float
    unmet: float


@dataclass(frozen=True, slots=True)
class UsageLimit:
    """A cluster manager's own cap on what some jobs may hold at once, such as those of one user.

    `amounts` is what each job that it covers, running or waiting, counts for while it runs. Together, those
    that run may have `most`. `name` completes "It waits for ...", as "QOS normal's MaxJobsPerUser of 2" does.
    """

    name: str
    most: float
    amounts: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class ServiceState:
    """What a cluster manager says of a service, besides its holding.

    A holding includes replicas that are asked for and have room, but `placed_gpus` only those with nodes.
    A pending replica may preempt any pod below its `priority`, but only those under `preempts_below` are sure
    to go before a job that must be spared. It may have the GPUs of the running jobs in `yielding`, which are
    terminating or have bypassed the queue.

    If its replicas go in a fixed order, the last of `replicas` goes first. `limited_by` says what keeps it
    from shrinking, or from growing beyond `most_gpus`. The `barred` nodes would take no new pod of it.
    """

    placed_gpus: int
    priority: int = 0
    preempts_below: int = 0
    yielding: frozenset[str] = frozenset()
    pod_gpus: int | None = None
    replicas: Sequence[GpusByNode] = ()
    may_shrink: bool = True
    most_gpus: int | None = None
    limited_by: str = ""
    barred: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class PendingPod:
    """A pod that gpuplan does not manage, and that its manager starts as soon as one of `nodes` has room.

    It is `bound_for` a node that has room already. Its `owner` is a job's id or a service's name.
    """

    name: str
    gpus: int
    nodes: frozenset[str]
    priority: int = 0
    bound_for: str | None = None
    owner: str = ""


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A cluster at one instant: its nodes, its jobs, and the GPUs that each service holds.

    `nodes` are those that are up or drained, and `waiting` is in order of submission. Only the next tasks of
    a long array are listed there. `unlisted` has, by the last of them, how many more wait behind it.

    A job that was told to start counts as running. If it has failed to for too long, `stuck` says why, and
    `same_cause` has the waiting jobs that this would stop too. `unplanned` says why a job that names a queue
    is not planned.

    A service in `saturated` wants more than it holds, right now. Nothing recent is known of one in
    `metrics_stale`. Of the `spot` nodes, those in `interrupted` are about to be taken away.

    Only Kubernetes reports `services`, `pending` pods, and the `priorities` of jobs, which are otherwise 0.

    `revision` is that of the operators' directives, once they have been applied to it. The `withheld` jobs
    may not start until an operator says so, and a cycle does not see them in `waiting`.
    """

    time: Instant
    nodes: Sequence[Node]
    waiting: Sequence[JobSpec]
    running: Sequence[Attempt]
    holdings: Mapping[str, GpusByNode]
    readings: Mapping[str, ServiceUsage] = field(default_factory=dict)
    maintenance: Sequence[Maintenance] = ()
    stuck: Mapping[str, str] = field(default_factory=dict)
    saturated: frozenset[str] = frozenset()
    metrics_stale: frozenset[str] = frozenset()
    warnings: Sequence[str] = ()
    limits: Sequence[UsageLimit] = ()
    unlisted: Mapping[str, int] = field(default_factory=dict)
    same_cause: Mapping[str, Sequence[str]] = field(default_factory=dict)
    spot: frozenset[str] = frozenset()
    interrupted: frozenset[str] = frozenset()
    unplanned: Mapping[str, str] = field(default_factory=dict)
    services: Mapping[str, ServiceState] = field(default_factory=dict)
    pending: Sequence[PendingPod] = field(default_factory=list)
    priorities: Mapping[str, int] = field(default_factory=dict)
    revision: int = 0
    withheld: frozenset[str] = frozenset()

    def with_each_job(self, change: Callable[[JobSpec], JobSpec]) -> "Snapshot":
        """The snapshot with this change made to every job, waiting or running."""
        running = [replace(attempt, job=change(attempt.job)) for attempt in self.running]
        return replace(self, waiting=list(map(change, self.waiting)), running=running)

    def free_gpus(self) -> dict[str, int]:
        free = {node.name: node.gpus for node in self.nodes}
        for held in (*(attempt.nodes for attempt in self.running), *self.holdings.values()):
            for node, gpus in held.items():
                free[node] -= gpus
        return free


Solver: TypeAlias = Literal["heuristic", "milp"]


@dataclass(frozen=True, slots=True)
class Reason:
    """Who decided an action, and why, in a sentence. The baselines give none."""

    by: Solver
    text: str


@dataclass(frozen=True, slots=True)
class StartJob:
    """Start a waiting job on these GPUs of each node."""

    job_id: str
    nodes: GpusByNode
    reason: Reason | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class ScaleService:
    """Give a service these GPUs of each node. They are its whole holding, so doing it twice does no harm."""

    service: str
    nodes: GpusByNode
    reason: Reason | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class StopJob:
    """Preempt a job. It returns to the queue, and loses what it has not checkpointed."""

    job_id: str
    reason: Reason | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class WithdrawJob:
    """Return a job that was told to start, and has not, to the queue as it was submitted."""

    job_id: str
    reason: Reason | None = field(default=None, compare=False, repr=False)


Action: TypeAlias = StartJob | StopJob | WithdrawJob | ScaleService


@dataclass(frozen=True, slots=True)
class Refusal:
    """An action that the cluster did not carry out, and why."""

    action: Action
    reason: str
