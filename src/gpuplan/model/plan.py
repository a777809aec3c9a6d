"""A plan, which gives each GPU in each step to one workload or none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

Mode: TypeAlias = Literal["fast", "full", "fifo"]


@dataclass(frozen=True, slots=True)
class PlacedJob:
    """A job's place in a plan: the step in which it starts, and its GPUs.

    A running job that is to be stopped gives up its GPUs at the start of step `stop`.
    """

    id: str
    start: int
    gpus: tuple[str, ...]
    stop: int | None = None


@dataclass(frozen=True, slots=True)
class Wait:
    """When a job that does not start now is expected to, and why not sooner.

    `expected_start` is a step, which may lie past the horizon. It is None if the job can never start.
    """

    id: str
    expected_start: int | None
    reason: str


class Explanation(Protocol):
    """The expected start and the reason of every job that does not start at step 0.

    The optimizer works each of the two out when it is first read.
    """

    @property
    def starts(self) -> Mapping[str, int | None]: ...

    @property
    def reasons(self) -> Mapping[str, str]: ...


@dataclass(frozen=True, slots=True)
class StoredExplanation:
    """An explanation that is already worked out, as one read from the database is."""

    starts: Mapping[str, int | None] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class WaitingJob:
    """A job that the plan does not start within its horizon."""

    id: str
    explanation: Explanation = field(default_factory=StoredExplanation, compare=False, repr=False)

    @property
    def reason(self) -> str:
        return self.explanation.reasons[self.id]


@dataclass(frozen=True, slots=True)
class ServiceHolding:
    """A service's place in a plan. `gpus[step]` are the GPUs that it holds in that step."""

    name: str
    gpus: tuple[tuple[str, ...], ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """The answer to a problem: when and where each job runs, and what each service holds.

    `jobs` are in the order in which the planner placed them. No legal plan scores above `bound`.
    """

    mode: Mode
    objective: float
    jobs: tuple[PlacedJob, ...]
    waiting: tuple[WaitingJob, ...]
    services: tuple[ServiceHolding, ...]
    bound: float | None = None
    warnings: tuple[str, ...] = ()
    explanation: Explanation = field(default_factory=StoredExplanation, compare=False, repr=False)

    @property
    def waits(self) -> tuple[Wait, ...]:
        """Every job that does not start at step 0: those planned for later, then those left waiting."""
        reasons = self.explanation.reasons
        return tuple(Wait(job, start, reasons[job]) for job, start in self.explanation.starts.items())

    @property
    def gap(self) -> float | None:
        """The most by which a better plan could beat this one, as a share of the bound."""
        if self.bound is None:
            return None
        return max(0.0, self.bound - self.objective) / max(abs(self.bound), abs(self.objective), 1e-9)

    def start_of(self, job_id: str) -> int | None:
        """The step in which a job starts, or None if it is left waiting."""
        starts = {job.id: job.start for job in self.jobs} | dict.fromkeys(job.id for job in self.waiting)
        return starts[job_id]

    def to_dict(self) -> dict[str, Any]:
        """The plan as `gpuplan plan --json` prints it.

        `jobs` has each placed job's `start` step and `gpus`, and the step at which a running job must `stop`.
        The others are in `waiting`. Each job that does not start at step 0 also has an `expected_start` and a
        `reason`. A service's `gpus` has one list for each step. No legal plan scores above `bound`, which
        only full mode gives.
        """
        told = {w.id: {"expected_start": w.expected_start, "reason": w.reason} for w in self.waits}
        return {
            "mode": self.mode,
            "objective": self.objective,
            "bound": self.bound,
            "jobs": [
                {"id": j.id, "start": j.start, "gpus": list(j.gpus), "stop": j.stop, **told.get(j.id, {})}
                for j in self.jobs
            ],
            "waiting": [{"id": job.id, **told.get(job.id, {})} for job in self.waiting],
            "services": [{"name": s.name, "gpus": [list(gpus) for gpus in s.gpus]} for s in self.services],
            "warnings": list(self.warnings),
        }
