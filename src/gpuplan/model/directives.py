"""Directives: what operators have told the planner about a job, some nodes or a service's demand."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import Instant, iso
from gpuplan.model.wording import gpu_count, named

DirectiveKind: TypeAlias = Literal["priority", "hold", "approve", "drain", "announce"]


@dataclass(frozen=True, slots=True)
class JobInstruction:
    """A hold, an approval or a priority, for one job or for a whole Slurm array.

    Kubernetes reuses names, so there it is only for the job that was `submitted` then. An approval is for
    no more than the `gpus` and the `limit_seconds` that the operator saw.
    """

    kind: Literal["priority", "hold", "approve"]
    job_id: str
    submitted: Instant | None = None
    priority: float | None = None
    gpus: int = 0
    limit_seconds: float | None = None

    @property
    def subject(self) -> str:
        return self.job_id

    def __str__(self) -> str:
        if self.kind == "priority":
            return f"Job {self.job_id} has priority {self.priority:g}."
        return f"Job {self.job_id} is {'held' if self.kind == 'hold' else 'approved'}."

    def covers(self, job: JobSpec) -> bool:
        return self.job_id in (job.id, job.family) and self.submitted in (None, job.submitted)


@dataclass(frozen=True, slots=True)
class Drain:
    """A window in which nodes take no work. With `close`, their cluster manager keeps other work off too."""

    kind: Literal["drain"]
    nodes: tuple[str, ...]
    start: Instant
    end: Instant
    close: bool = False

    @property
    def subject(self) -> str:
        return ",".join(self.nodes)[:200]

    def __str__(self) -> str:
        how = "Drain and close" if self.close else "Drain"
        return f"{how} {named('node', self.nodes)} from {iso(self.start)} to {iso(self.end)}."


@dataclass(frozen=True, slots=True)
class DemandEvent:
    """A window in which a service expects its usual demand times `factor`, plus `gpus`."""

    kind: Literal["announce"]
    service: str
    start: Instant
    end: Instant
    factor: float = 1.0
    gpus: float = 0.0

    @property
    def subject(self) -> str:
        return self.service

    def __str__(self) -> str:
        times = f"{self.factor:g} times " * (self.factor != 1)
        more = f" and {gpu_count(round(self.gpus, 2) if self.gpus % 1 else int(self.gpus))} more"
        when = f"from {iso(self.start)} to {iso(self.end)}"
        return f"Service {self.service} expects {times}its usual demand{more * bool(self.gpus)} {when}."


Instruction: TypeAlias = JobInstruction | Drain | DemandEvent


@dataclass(frozen=True, slots=True)
class Directive:
    """An instruction, with who gave it, when and why. `team` owns its job or service.

    It is `missing_since` the first cycle that did not see its job.
    """

    id: int
    instruction: Instruction
    given: Instant
    actor: str
    note: str = ""
    team: str = ""
    missing_since: Instant | None = None

    def is_in_force(self, now: Instant) -> bool:
        return (
            self.missing_since is None
            if isinstance(self.instruction, JobInstruction)
            else now < self.instruction.end
        )


@dataclass(frozen=True, slots=True)
class Directives:
    """Those that have not been undone. `revision` changes whenever an operator gives or undoes one."""

    revision: int = 0
    standing: tuple[Directive, ...] = ()
