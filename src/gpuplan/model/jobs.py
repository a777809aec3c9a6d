"""Jobs as a cluster manager sees them: submitted, perhaps started, perhaps ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from gpuplan.model.units import Instant

JobKind: TypeAlias = Literal["training", "batch_inference", "quantization"]
Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "timeout", "preempted"]
ManagerName: TypeAlias = Literal["slurm", "kubernetes"]
GpusByNode: TypeAlias = Mapping[str, int]

DEFAULT_SPEEDUP = 1.8


@dataclass(frozen=True, slots=True)
class JobSpec:
    """All that is known of a job before it runs. Its needs are as for a problem's job.

    A job that is not `managed` is forecast and planned around, but never started or stopped.
    """

    id: str
    submitted: Instant
    gpus: int
    kind: JobKind | None = None
    priority: float = 1.0
    team: str = ""
    limit_seconds: float | None = None
    max_gpus: int | None = None
    gpus_per_node: int | None = None
    pools: tuple[str, ...] = ()
    description: Mapping[str, str | float | bool] = field(default_factory=dict)
    queue: str = ""
    nodes: tuple[str, ...] = ()
    gpu_memory_gb: float = 0.0
    cpus: float = 0.0
    memory_gb: float = 0.0
    earliest: Instant | None = None
    deadline: Instant | None = None
    after: tuple[str, ...] = ()
    checkpointable: bool = False
    manager: ManagerName | None = None
    managed: bool = True

    @property
    def ready(self) -> Instant:
        return max(self.submitted, self.earliest or 0)

    def may_use(self, pool: str) -> bool:
        return not self.pools or pool in self.pools


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a job. A requeued job has several, numbered from 0.

    A `terminating` is work that is over, but has yet to give up its GPUs. It is no part of the history.
    """

    job: JobSpec
    started: Instant
    nodes: GpusByNode = field(default_factory=dict)
    number: int = 0
    ended: Instant | None = None
    outcome: Outcome | None = None
    terminating: bool = False

    @property
    def gpus(self) -> int:
        return sum(self.nodes.values()) or self.job.gpus
