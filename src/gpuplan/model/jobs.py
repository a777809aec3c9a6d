"""Jobs: what one asks for, what its cluster manager knows of it, and each attempt to run it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeAlias

from gpuplan.model.units import Instant

JobKind: TypeAlias = Literal["training", "batch_inference", "quantization"]
Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "timeout", "preempted"]
ManagerName: TypeAlias = Literal["slurm", "kubernetes"]
GpusByNode: TypeAlias = Mapping[str, int]

DEFAULT_SPEEDUP = 1.8


@dataclass(frozen=True, slots=True)
class JobRequest:
    """What a job asks of the cluster. These fields are declared here alone.

    `JobSpec` adds what a cluster manager knows, in clock time, and `Job` adds what a problem needs, in steps.
    A problem file's jobs have the fields of `Job`.
    """

    id: str
    """The job's name, which no other job has."""
    gpus: int
    """The GPUs that it asks for."""
    _: KW_ONLY
    kind: JobKind | None = None
    """The sort of work that it does."""
    priority: float = 1.0
    """Its weight beside other work. A job of priority 2 counts for twice as much as one of priority 1."""
    team: str = ""
    """The team whose quota and fair share it uses."""
    max_gpus: int | None = None
    """The planner may double `gpus` again and again, up to this."""
    gpus_per_node: int | None = None
    """It takes this many GPUs of each node. If unset, it takes part of one node, or several whole nodes."""
    pools: tuple[str, ...] = ()
    """The pools that it may run in. If none is named, it may use any."""
    nodes: tuple[str, ...] = ()
    """The nodes that it may run on. If none is named, it may use any."""
    gpu_memory_gb: float = 0.0
    """The memory that it needs in each GPU."""
    cpus: float = 0.0
    """The CPUs that it needs on each of its nodes."""
    memory_gb: float = 0.0
    """The memory that it needs on each of its nodes."""
    after: tuple[str, ...] = ()
    """The ids of the jobs that must end before it starts."""
    checkpointable: bool = False
    """Whether it can resume from a checkpoint. Only then may it be stopped."""

    @property
    def minds_neighbours(self) -> bool:
        """Whether it and the other jobs on a node can be in each other's way, apart from GPUs."""
        return bool(self.cpus or self.memory_gb)

    def may_use(self, pool: str) -> bool:
        return not self.pools or pool in self.pools

    def request(self, **changes: Any) -> dict[str, Any]:
        """These fields alone, by name, to build another form of the same job from."""
        return {name: getattr(self, name) for name in _REQUEST_FIELDS} | changes


_REQUEST_FIELDS = tuple(each.name for each in fields(JobRequest))


@dataclass(frozen=True, slots=True, kw_only=True)
class JobSpec(JobRequest):
    """A submitted job: all that is known of it before it runs.

    A job that is not `managed` is forecast and planned around, but never started or stopped.
    """

    submitted: Instant
    limit_seconds: float | None = None
    description: Mapping[str, str | float | bool] = field(default_factory=dict)
    queue: str = ""
    earliest: Instant | None = None
    deadline: Instant | None = None
    manager: ManagerName | None = None
    managed: bool = True
    checkpoint_interval_seconds: float | None = None  # If unset, `Settings.seconds_lost` has a default.
    restart_seconds: float | None = None  # Likewise.

    @property
    def ready(self) -> Instant:
        return max(self.submitted, self.earliest or 0)

    @property
    def family(self) -> str:
        """The id of its Slurm array, or else its own."""
        return self.id.partition("_")[0] if self.manager == "slurm" else self.id


class HeldSpan(NamedTuple):
    """GPUs that an attempt held on one node for part of its run. With no `until`, it held them to its end."""

    node: str
    gpus: int
    since: Instant
    until: Instant | None = None


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a job. A requeued job has several, numbered from 0.

    A `terminating` attempt is over, but has yet to give up its GPUs. It is no part of the history.

    It held its `nodes` from its start to its end, unless it has `held_spans`, which then say what it held
    when. After one that Slurm `ended_by_resize`, the job ran on as the next attempt, with nothing lost.
    """

    job: JobSpec
    started: Instant
    nodes: GpusByNode = field(default_factory=dict)
    number: int = 0
    ended: Instant | None = None
    outcome: Outcome | None = None
    terminating: bool = False
    held_spans: Sequence[HeldSpan] = field(default=(), compare=False)
    suspended_seconds: float = 0.0
    ended_by_resize: bool = False

    @property
    def gpus(self) -> int:
        return sum(self.nodes.values()) or self.job.gpus
