"""A list schedule on counts of GPUs. Steps count from the horizon's end."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from functools import cache
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from gpuplan.model.eligibility import ROUNDING
from gpuplan.model.headroom import Headroom
from gpuplan.model.units import Ints

NO_START = -1
UNLIMITED = -1


class Supply(NamedTuple):
    """The GPUs that there are to schedule.

    A resource is a pool or, after the pools, a team. Past `room`'s last step, no gap is filled.
    """

    gpus: Ints  # [resource]
    room: Ints  # [resource, step] GPUs that neither jobs nor maintenance take
    wanted: Ints  # [pool, step] by services
    slots: Ints  # [resource] GPUs left for jobs past the last step
    free_from: Ints  # [resource, slot] rising; the step after the last, or later


class Backlog(NamedTuple):
    """The jobs to schedule. Each comes after those that it depends on."""

    ids: list[str]
    size: Ints  # [job, pool] 0 if it does not fit
    steps: Ints  # [job, pool]
    ready: Ints  # [job, pool]
    team: list[int]  # [job] its resource, or UNLIMITED
    after: list[list[int]]  # [job] the jobs that it depends on


class LimitQueues:
    """When the usage limits have room for each next job. Under one limit, jobs start in turn.

    `headroom` has no job counted, and `ends` has the end of each job that already runs.
    """

    def __init__(self, headroom: Headroom, ends: Mapping[str, int]) -> None:
        self._headroom, self._left = headroom, list(headroom.left)
        self._ends: list[list[tuple[int, float]]] = [[] for _ in self._left]
        self._open_from = [0] * len(self._left)
        for job_id, end in ends.items():
            self.take(job_id, end)

    def wait_for(self, job_id: str) -> int:
        """The step by which enough jobs have ended to leave it room, or NO_START."""
        if self._headroom.forbidding(job_id):
            return NO_START
        step = 0
        for limit, amount in self._headroom.amounts(job_id):
            while amount > self._left[limit] + ROUNDING and self._ends[limit]:
                end, freed = heappop(self._ends[limit])
                self._left[limit] += freed
                self._open_from[limit] = max(self._open_from[limit], end)
            step = max(step, self._open_from[limit])
        return step

    def take(self, job_id: str, end: int) -> None:
        for limit, amount in self._headroom.amounts(job_id):
            self._left[limit] -= amount
            heappush(self._ends[limit], (end, amount))


def list_schedule(supply: Supply, backlog: Backlog, queues: LimitQueues) -> list[int]:
    """Give each job in turn its soonest end. Returns each one's start, or NO_START."""
    timeline = _Timeline(supply)
    starts: list[int] = []
    ends: list[int] = []
    by_pool = backlog.size.tolist(), backlog.steps.tolist(), backlog.ready.tolist()
    for job_id, sizes, steps, ready, team, after in zip(
        backlog.ids, *by_pool, backlog.team, backlog.after, strict=True
    ):
        waits_until = [queues.wait_for(job_id) if any(sizes) else NO_START, *(ends[other] for other in after)]
        best = start = end = NO_START
        for pool, size in enumerate(() if NO_START in waits_until else sizes):
            if size and (team == UNLIMITED or size <= supply.gpus[team]):
                step = timeline.first_room(pool, team, size, steps[pool], max(0, ready[pool], *waits_until))
                if best == NO_START or step + steps[pool] < end:
                    best, start, end = pool, step, step + steps[pool]
        for resource in (best, team):
            if best != NO_START and resource != UNLIMITED:
                timeline.take(resource, sizes[best], start, end)
        if best != NO_START:
            queues.take(job_id, end)
        starts.append(start)
        ends.append(end)
    return starts


class _Timeline:
    """What the jobs scheduled so far leave of a supply."""

    def __init__(self, supply: Supply) -> None:
        self._supply, self._last = supply, supply.room.shape[1]
        self._room = list(supply.room.copy())
        self._free_from: list[list[int]] = [
            row[:slots].tolist() for row, slots in zip(supply.free_from, supply.slots, strict=True)
        ]
        self._needs = cache(self._find_needs)

    def first_room(self, pool: int, team: int, size: int, steps: int, start: int) -> int:
        """A job that no valley of demand could hold gets its GPUs from services, as an overdue job does."""
        longest_valley, beside_services, displacing = self._needs(pool, size)
        has_room = self._room[pool] >= (beside_services if steps <= longest_valley else displacing)
        if team != UNLIMITED:
            has_room &= self._room[team] >= size
        if start < self._last:
            # With a byte for each step, a gap is a substring. Every step after the last counts as free.
            gap = b"\1" * min(steps, self._last)
            start = (has_room.tobytes() + gap).find(gap, start)
        for resource in (pool, team):
            if resource != UNLIMITED and start + steps > self._last:
                slots = self._free_from[resource]
                free_from = slots[min(size, len(slots)) - 1]
                start = max(start, free_from) if free_from > self._last else start
        return start

    def take(self, resource: int, size: int, start: int, end: int) -> None:
        if start < self._last:
            self._room[resource][start:end] -= size
        if end > self._last:
            # Of the slots that are free in time, take those that came free last, and keep the row rising.
            slots = self._free_from[resource]
            taken = min(size, len(slots))
            stop = bisect_right(slots, max(start, self._last), lo=taken)
            del slots[stop - taken : stop]
            place = bisect_left(slots, end)
            slots[place:place] = [end] * taken

    def _find_needs(self, pool: int, size: int) -> tuple[int, Ints, Ints]:
        """The longest valley that holds this size, and the room that it needs in each step.

        The room is given twice: with services' demand met, and with their peaks cut to let the job fit.
        """
        wanted, gpus = self._supply.wanted[pool], self._supply.gpus[pool]
        longest_valley = max(map(len, (wanted <= gpus - size).tobytes().split(b"\0")))
        return longest_valley, np.minimum(wanted, gpus) + size, np.minimum(wanted + size, gpus)
