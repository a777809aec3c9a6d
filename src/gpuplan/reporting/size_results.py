"""What a sweep over cluster sizes found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuplan.domain.units import Instant

PLANNER, BASELINE = "fast", "first-fit"
TITLES = {PLANNER: "gpuplan", BASELINE: "First fit, peak reserved"}


@dataclass(frozen=True, slots=True)
class Targets:
    """Upper limits. Unmet demand is a share, by service."""

    mean_wait_hours: float | None
    p99_wait_hours: float | None
    unmet_demand: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class Measured:
    """The waits include those still to come for the jobs `waiting_at_end`, unless they are `stranded`."""

    mean_wait_hours: float
    p99_wait_hours: float
    unmet_demand: Mapping[str, float]
    utilization: float
    waiting_at_end: int
    stranded: int

    @property
    def worst_unmet(self) -> float:
        return max(self.unmet_demand.values(), default=0.0)


@dataclass(frozen=True, slots=True)
class Trial:
    """Nothing is `measured` on a cluster that cannot hold a job or a service. `misses` then says which."""

    policy: str
    nodes: Mapping[str, int]
    served: float | None
    gpus: int
    cost: float
    measured: Measured | None = None
    misses: tuple[str, ...] = ()

    def contains(self, other: "Trial") -> bool:
        return all(count >= other.nodes[group] for group, count in self.nodes.items())


@dataclass(frozen=True, slots=True)
class Sizing:
    start: Instant
    end: Instant
    cost_unit: str
    targets: Targets
    trials: Sequence[Trial]
    notes: Sequence[str] = ()

    def of(self, policy: str) -> list[Trial]:
        """Cheapest first, and on one cluster the highest aim first."""
        own = (trial for trial in self.trials if trial.policy == policy)
        return sorted(own, key=lambda trial: (trial.cost, trial.gpus, -(trial.served or 0)))

    def smallest(self, policy: str) -> Trial | None:
        return next((trial for trial in self.of(policy) if not trial.misses), None)
