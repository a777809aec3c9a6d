"""The answer that a sweep's trials give: each policy's smallest cluster, and the saving between two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TypeAlias

import pandas as pd

from gpuplan.model.units import HOUR, Instant
from gpuplan.simulation.case import Case
from gpuplan.simulation.fidelity import has_real_waits
from gpuplan.simulation.incidents import YEAR
from gpuplan.simulation.sizing.assumptions import AS_RECORDED, Assumptions
from gpuplan.simulation.sizing.trials import (
    GPU_HOURS,
    PeriodOutcome,
    SizingTargets,
    SizingTrial,
    cost_unit,
)

# Whether a trial passes, given whether it met the targets in each period.
OfPeriods: TypeAlias = Callable[[list[bool]], bool]


@dataclass(frozen=True, slots=True)
class Bracket:
    """The cheapest trial that passes, and the next smaller one tried. If none passes, that is the largest."""

    best: SizingTrial | None
    miss: SizingTrial | None

    @property
    def gap(self) -> int:
        """The nodes between the two. With no miss, a cluster must still have a node in each group."""
        if not self.best:
            return 0
        smaller = sum(self.miss.nodes.values()) if self.miss else len(self.best.nodes) - 1
        return sum(self.best.nodes.values()) - smaller

    @property
    def untried_gpus(self) -> int:
        """How many fewer GPUs than the best's might also do."""
        if not self.best:
            return 0
        return round((self.best.gpus - (self.miss.gpus if self.miss else 0)) * (self.gap - 1) / self.gap)


def bracket(trials: Iterable[SizingTrial], policy: str, of_periods: OfPeriods = all) -> Bracket:
    own = sorted((trial for trial in trials if trial.policy == policy), key=lambda trial: trial.cheapness)
    best = next(
        (t for t in own if of_periods([not each.misses for each in t.periods] or [not t.misses])), None
    )
    if not best:
        return Bracket(None, min(own, key=lambda trial: (-trial.gpus, len(trial.misses)), default=None))
    smaller = [trial for trial in own if best.contains(trial) and trial.nodes != best.nodes]
    return Bracket(best, smaller[-1] if smaller else None)


@dataclass(frozen=True, slots=True)
class Saving:
    """What one policy's smallest cluster saves over another's. It is negative if it needs more."""

    gpus: int
    """The GPUs saved."""
    cost: float
    """The cost saved in the time replayed."""
    cost_per_year: float
    """That cost, scaled to 365 days."""
    least_gpus: int
    """The least that the saving could be, given the sizes that were not tried."""
    most_gpus: int
    """The most that it could be."""


@dataclass(frozen=True, slots=True)
class SizingPeriod:
    """One period, and the work submitted in it after growth."""

    start: Instant
    end: Instant
    jobs: int
    job_gpu_hours: float
    carried_jobs: int


@dataclass(frozen=True, slots=True)
class LeftOut:
    """The recorded jobs that no trial has, as today's cluster has no room for them."""

    jobs: int
    most_gpus: int
    share_of_gpu_hours: float


@dataclass(frozen=True, slots=True)
class SizingResult:
    """All the trials of a sweep, and what it takes to read them.

    `limits` is what the waits would be with unlimited GPUs. `prices` are of a GPU-hour, by pool.
    """

    start: Instant
    end: Instant
    cost_unit: str
    targets: SizingTargets
    trials: Sequence[SizingTrial]
    notes: Sequence[str] = ()
    today_gpus: int | None = None
    assumed: Assumptions = AS_RECORDED
    periods: Sequence[SizingPeriod] = ()
    limits: PeriodOutcome | None = None
    fidelity_warning: str | None = None
    synthetic: bool = False
    left_out: LeftOut | None = None
    prices: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def is_priced(self) -> bool:
        return self.cost_unit != GPU_HOURS

    def of(self, policy: str) -> list[SizingTrial]:
        return sorted((t for t in self.trials if t.policy == policy), key=lambda trial: trial.cheapness)

    def smallest(self, policy: str) -> SizingTrial | None:
        """The cheapest that meets the targets in every period."""
        return bracket(self.trials, policy).best

    def smallest_by_period(self, policy: str) -> list[SizingTrial | None]:
        return [bracket(self.trials, policy, itemgetter(index)).best for index in range(len(self.periods))]

    def saving(self, policy: str, over: str) -> Saving | None:
        ours, theirs = bracket(self.trials, policy), bracket(self.trials, over)
        if not ours.best or not theirs.best:
            return None
        gpus, cost = theirs.best.gpus - ours.best.gpus, theirs.best.cost - ours.best.cost
        yearly = cost * YEAR / (self.end - self.start)
        return Saving(gpus, cost, yearly, gpus - theirs.untried_gpus, gpus + ours.untried_gpus)


def summarize(
    case: Case,
    targets: SizingTargets,
    trials: Sequence[SizingTrial],
    assumed: Assumptions = AS_RECORDED,
    periods: Sequence[Case] = (),
    limits: PeriodOutcome | None = None,
    fidelity_warning: str | None = None,
) -> SizingResult:
    """`case` is as it was recorded, and `periods` are as they were replayed."""
    settings, notes = case.settings, list(case.notes)
    if not (case.synthetic or has_real_waits(case)):
        notes.append("Too few jobs have a start time to check the simulator against the real waits.")
    return SizingResult(
        case.start,
        case.end,
        cost_unit(settings),
        targets,
        trials,
        notes,
        today_gpus=sum(group.count * group.gpus for group in settings.nodes),
        assumed=assumed,
        periods=[_described(period) for period in periods or [case]],
        limits=limits,
        fidelity_warning=fidelity_warning,
        synthetic=case.synthetic,
        left_out=_left_out(case),
        prices={pool.name: pool.price for pool in settings.cluster_pools()},
    )


def _left_out(case: Case) -> LeftOut | None:
    if (jobs := case.misfits) is None or jobs.empty:
        return None
    work = _gpu_hours(jobs)
    return LeftOut(len(jobs), int(jobs["gpus"].max()), work and work / (work + _gpu_hours(case.judged)))


def _described(period: Case) -> SizingPeriod:
    jobs = period.judged
    return SizingPeriod(period.start, period.end, len(jobs), _gpu_hours(jobs), len(period.carried))


def _gpu_hours(jobs: pd.DataFrame) -> float:
    return float(jobs["gpus"] @ jobs["run_seconds"]) / HOUR
