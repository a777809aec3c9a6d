"""A list schedule on counts of GPUs. Steps count from the horizon's end."""

from typing import NamedTuple

from gpuplan.model.units import Ints
from gpuplan.optimizer.heuristic.kernels.jit import entry_point, merged

NEVER = -1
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

    size: Ints  # [job, pool] 0 if it does not fit
    steps: Ints  # [job, pool]
    ready: Ints  # [job, pool]
    team: Ints  # [job] its resource, or UNLIMITED
    first_after: Ints  # [job] its place in `after`, and a last entry that closes the last range
    after: Ints


@entry_point
def list_schedule(supply: Supply, backlog: Backlog, start: Ints, end: Ints) -> None:
    """Give each job in turn its soonest end. `start` and `end` begin as NEVER."""
    for job in range(len(start)):
        ready, team, best = 0, backlog.team[job], NEVER
        for index in range(backlog.first_after[job], backlog.first_after[job + 1]):
            before = end[backlog.after[index]]
            ready = NEVER if min(ready, before) == NEVER else max(ready, before)
        for pool in range(len(supply.wanted)):
            size, steps = backlog.size[job, pool], backlog.steps[job, pool]
            if size and ready != NEVER and (team == UNLIMITED or size <= supply.gpus[team]):
                step = _first_room(supply, pool, team, size, steps, max(ready, backlog.ready[job, pool]))
                if best == NEVER or step + steps < end[job]:
                    best, start[job], end[job] = pool, step, step + steps
        for resource in (best, team):
            if best != NEVER and resource != UNLIMITED:
                _take(supply, resource, backlog.size[job, best], start[job], end[job])


@merged
def _first_room(supply: Supply, pool: int, team: int, size: int, steps: int, start: int) -> int:
    """A job that no valley of demand could hold gets its GPUs from services, as an overdue job does."""
    last, spare, valley = supply.room.shape[1], supply.gpus[pool] - size, 0
    for step in range(last):
        valley = valley + 1 if supply.wanted[pool, step] <= spare else 0
        if valley == steps:
            break
    most_wanted = supply.gpus[pool] if valley == steps else spare
    step = start
    while step < min(start + steps, last):
        room = supply.room[pool, step] - min(supply.wanted[pool, step], most_wanted)
        step += 1
        if room < size or (team != UNLIMITED and supply.room[team, step - 1] < size):
            start = step
    for resource in (pool, team):
        if resource != UNLIMITED and start + steps > last:
            free_from = supply.free_from[resource, min(size, supply.slots[resource]) - 1]
            start = max(start, free_from) if free_from > last else start
    return start


@merged
def _take(supply: Supply, resource: int, size: int, start: int, end: int) -> None:
    last, slots = supply.room.shape[1], supply.slots[resource]
    for step in range(start, min(end, last)):
        supply.room[resource, step] -= size
    if end > last:
        # Of the slots that are free in time, take those that came free last, and keep the row rising.
        free_from, taken = supply.free_from[resource], min(size, slots)
        slot = taken
        while slot < slots and free_from[slot] < end:
            if free_from[slot] > max(start, last):
                free_from[slot - taken] = free_from[slot]
            slot += 1
        for index in range(slot - taken, slot):
            free_from[index] = end
