"""What the writer last saw and planned, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pydantic import TypeAdapter

from gpuplan.control.memory import Memory
from gpuplan.domain.plan import PlacedJob, Plan, ServiceHolding, StoredExplanation, WaitingJob
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import Instant

Mode: TypeAlias = Literal["apply", "shadow"]


@dataclass(frozen=True, slots=True)
class Band:
    """A service's forecast in GPUs, for each step of the plan."""

    p10: tuple[float, ...]
    p50: tuple[float, ...]
    p90: tuple[float, ...]
    floor: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Basis:
    """`snapshot` is as observed, before any action. `run_steps` is how long the plan runs each placed job."""

    snapshot: Snapshot
    memory: Memory
    step_start: Instant
    step_seconds: float
    run_steps: Mapping[str, int] = field(default_factory=dict)
    bands: Mapping[str, Band] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class State:
    """Step 0 of `plan` is the cluster as the actions leave it, or in shadow mode would have."""

    basis: Basis
    plan: Plan

    def dump(self) -> dict[str, Any]:
        return {"basis": _BASIS.dump_python(self.basis, mode="json"), "plan": self.plan.to_dict()}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "State":
        return cls(_BASIS.validate_python(stored["basis"]), _load_plan(stored["plan"]))


_BASIS = TypeAdapter(Basis)


def _load_plan(stored: dict[str, Any]) -> Plan:
    told = [job for job in stored["jobs"] + stored["waiting"] if "reason" in job]
    explanation = StoredExplanation(
        {job["id"]: job["expected_start"] for job in told}, {job["id"]: job["reason"] for job in told}
    )
    return Plan(
        stored["mode"],
        stored["objective"],
        tuple(PlacedJob(job["id"], job["start"], tuple(job["gpus"]), job["stop"]) for job in stored["jobs"]),
        tuple(WaitingJob(job["id"], explanation) for job in stored["waiting"]),
        tuple(ServiceHolding(held["name"], tuple(map(tuple, held["gpus"]))) for held in stored["services"]),
        stored["bound"],
        tuple(stored["warnings"]),
        explanation,
    )
