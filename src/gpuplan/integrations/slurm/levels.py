"""Choosing the SiteFactors that make Slurm's order follow the plan's.

A raised factor is a level, in millions, plus half a million, plus the factor that the job had before. So it
can be undone with nothing stored. For example, 5,000 at level 1,573 becomes 1,573,505,000.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuplan.integrations.slurm.jobs import SlurmJob

MOST_RAISED = 100
LEVEL = 1_000_000
# Slurm takes factors of up to 2,147,483,645.
LOWEST_LEVEL, HIGHEST_LEVEL = 1000, 2145
# A job with a larger factor of its own, or more priority than this, has been placed by an administrator.
MOST_OWN_FACTOR, MOST_PRIORITY = 400_000, LOWEST_LEVEL * LEVEL // 2
# Priorities within one level may differ by up to a level, so two jobs must be this many apart.
GAP = 2


class Factor(NamedTuple):
    """A SiteFactor, as the job's own and the level that gpuplan has added to it, if any."""

    own: int
    level: int = 0

    @classmethod
    def of(cls, value: int) -> "Factor":
        level, own = value // LEVEL, value % LEVEL - LEVEL // 2
        is_raised = LOWEST_LEVEL <= level <= HIGHEST_LEVEL and abs(own) <= MOST_OWN_FACTOR
        return cls(own, level) if is_raised else cls(value)

    @property
    def value(self) -> int:
        return self.own + (self.level * LEVEL + LEVEL // 2 if self.level else 0)


def levels_for(
    order: Sequence[SlurmJob], rivals: Iterable[SlurmJob], factors: Mapping[int, Factor]
) -> dict[int, int]:
    """By job number, the levels that put the first jobs in this order. As few as can be are changed.

    Slurm adds a factor to the priority that the job has anyway. So it is each job's height, which is that
    sum in levels, that must rise from the last job to the first.
    """
    last_first = _to_raise(order, rivals, factors)[::-1]
    bases = [_own_priority(job, factors) // LEVEL for job in last_first]
    heights = [factors[job.number].level + base for job, base in zip(last_first, bases, strict=True)]
    heights = _ascending(heights, LOWEST_LEVEL + max(bases, default=0), HIGHEST_LEVEL + min(bases, default=0))
    return {job.number: height - base for job, height, base in zip(last_first, heights, bases, strict=True)}


def _to_raise(
    order: Sequence[SlurmJob], rivals: Iterable[SlurmJob], factors: Mapping[int, Factor]
) -> list[SlurmJob]:
    """As many as are ahead of the first rival anyway, so a rival at the front is never passed."""

    def place(job: SlurmJob) -> tuple[float, ...]:
        return -_own_priority(job, factors), job.submitted, int(job.family.partition("+")[0])

    def may_move(job: SlurmJob) -> bool:
        is_known = job.number in factors and abs(factors[job.number].own) <= MOST_OWN_FACTOR
        return is_known and _own_priority(job, factors) <= MOST_PRIORITY

    order, first_rival = list(filter(may_move, order)), min(map(place, rivals), default=None)
    turns = sum(job.task_count for job in order if first_rival is None or place(job) < first_rival)
    raised = []
    for job in order[:MOST_RAISED] if len(order) > 1 else ():
        if (turns := turns - job.task_count) < 0:
            break
        raised.append(job)
    return raised


def _own_priority(job: SlurmJob, factors: Mapping[int, Factor]) -> int:
    factor = factors.get(job.number, Factor(0))
    return max((job.priority or 0) - (factor.value - factor.own), 1)


def _ascending(values: Sequence[int], lowest: int, highest: int) -> list[int]:
    """Numbers within the bounds that rise by at least `GAP`, and keep the most of `values`.

    For example, 10, 90, 30, 40 between 0 and 100 become 10, 20, 30, 40.
    """
    # With a gap taken off for each place, any run that never falls has room between its members.
    top = highest - GAP * (len(values) - 1)
    runs: list[list[tuple[int, int]]] = [[]]  # The one of each length that ends lowest.
    for index, value in enumerate(values):
        if lowest <= (slack := value - GAP * index) <= top:
            length = bisect_left(runs, slack + 1, lo=1, key=lambda run: run[-1][1])
            runs[length : length + 1] = [[*runs[length - 1], (index, slack)]]
    slacks = []
    for (first, low), (last, high) in pairwise([(-1, lowest), *runs[-1], (len(values), top)]):
        slacks += [low + (high - low) * step // (last - first) for step in range(1, last - first + 1)]
    return [slack + GAP * index for index, slack in enumerate(slacks[:-1])]
