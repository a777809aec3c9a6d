"""The signature that the cycle and its rivals share."""

from dataclasses import dataclass
from typing import Protocol

from gpuplan.config.settings import Settings
from gpuplan.control.memory import Memory
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.snapshot import Action, Snapshot


@dataclass(frozen=True, slots=True)
class Decision:
    """Where there is a plan, its step 0 is the cluster as the actions leave it."""

    actions: tuple[Action, ...]
    memory: Memory
    problem: Problem | None = None
    plan: Plan | None = None
    warnings: tuple[str, ...] = ()


class Policy(Protocol):
    def __call__(
        self, settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory
    ) -> Decision: ...
