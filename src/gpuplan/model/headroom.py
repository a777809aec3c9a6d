"""The rule on a cluster manager's usage limits. The policies and the explanations all ask here.

A job that a limit keeps from starting holds up no other: no nodes are reserved, no job is stopped and no
service shrinks for it. A job that has reserved nodes counts against its limits from then on.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from copy import copy

from gpuplan.model.eligibility import ROUNDING
from gpuplan.model.snapshot import UsageLimit


class Headroom:
    """What is `left` of each usage limit beside the jobs that are counted, which at first are `running`.

    A limit that all of its jobs together could not exceed is not among `limits`, so it costs nothing.
    """

    def __init__(self, limits: Iterable[UsageLimit], running: Iterable[str] = ()) -> None:
        self.limits = [limit for limit in limits if sum(limit.amounts.values()) > limit.most + ROUNDING]
        self.left = [limit.most for limit in self.limits]
        self._counted: set[str] = set()
        self._amounts = defaultdict[str, list[tuple[int, float]]](list)
        for number, limit in enumerate(self.limits):
            for job_id, amount in limit.amounts.items():
                if amount > 0:
                    self._amounts[job_id].append((number, amount))
        for job_id in running if self.limits else ():
            self.add(job_id)

    def copy(self) -> "Headroom":
        other = copy(self)
        other.left, other._counted = list(self.left), set(self._counted)
        return other

    def amounts(self, job_id: str) -> Sequence[tuple[int, float]]:
        """The index of each limit that covers the job, and what the job counts for in it."""
        return self._amounts.get(job_id, ())

    def needs(self, job_id: str) -> Sequence[tuple[int, float]]:
        """Its amounts, unless it is counted already."""
        return () if job_id in self._counted else self._amounts.get(job_id, ())

    def add(self, job_id: str) -> None:
        for number, amount in self.needs(job_id):
            self.left[number] -= amount
            self._counted.add(job_id)

    def take(self, job_id: str) -> bool:
        """Count the job if there is room for it, and say whether there was."""
        if has_room := not self.blocking(job_id):
            self.add(job_id)
        return has_room

    def blocking(self, job_id: str) -> UsageLimit | None:
        """A limit that has too little left for the job to start."""
        for number, amount in self.needs(job_id):
            if amount > self.left[number] + ROUNDING:
                return self.limits[number]
        return None

    def forbidding(self, job_id: str) -> UsageLimit | None:
        """A limit that the job would exceed even if no other ran."""
        for number, amount in self.amounts(job_id):
            if amount > self.limits[number].most + ROUNDING:
                return self.limits[number]
        return None
