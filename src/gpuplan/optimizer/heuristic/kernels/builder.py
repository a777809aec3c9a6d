"""Turning an order of jobs into starts and blocks, which are legal by construction.

That includes the rules that depend on the jobs placed before: CPUs and memory, teams' GPUs, and dependencies.
"""

import math

from gpuplan.model.units import Ints
from gpuplan.optimizer.heuristic.kernels.arrays import (
    NEVER,
    NOBODY,
    WAITING,
    ClusterArrays,
    Grid,
    JobArrays,
    LimitArrays,
    Schedule,
    UsageArrays,
)
from gpuplan.optimizer.heuristic.kernels.blocks import BlockRequest, find_block
from gpuplan.optimizer.heuristic.kernels.jit import inlined, kernel, merged

ROUNDING = 5e-10  # Half of what the checker allows, since the sums are taken in another order.


@kernel
def build(
    cluster: ClusterArrays,
    jobs: JobArrays,
    limits: LimitArrays,
    grid: Grid,
    usage: UsageArrays,
    schedule: Schedule,
    kept: int,
) -> float:
    """Place the jobs after the first `kept` anew. Returns what all gain, before any shortfall."""
    _clear(cluster, grid)
    total, is_limited = 0.0, len(limits.team) > 0
    if is_limited:
        _clear_usage(limits, usage)
    for position in range(len(schedule.order)):
        if is_limited:
            _pull_forward(limits, usage, schedule, position)
        job = max(schedule.order[position], 0)  # Numba then leaves out its test for a negative index.
        if position >= kept:
            _place(cluster, jobs, limits, grid, usage, schedule, job)
        if schedule.start[job] != WAITING:
            _occupy(cluster, jobs, grid, schedule, job)
            total += schedule.net[job]
            if is_limited:
                _use(cluster, jobs, limits, usage, schedule, job)
    return total


@kernel
def counted_shortfall(cluster: ClusterArrays, grid: Grid) -> float:
    """The price of the shortfall that the jobs add, if services could use any GPU that is left."""
    total = 0.0
    for pool in range(grid.load.shape[0]):
        for step in range(grid.load.shape[1]):
            short = -cluster.spare[pool, step]
            total += cluster.squeeze[pool, step, max(0, short + grid.load[pool, step])]
            total -= cluster.squeeze[pool, step, max(0, short)]
    return total


@inlined
def _clear(cluster: ClusterArrays, grid: Grid) -> None:
    grid.in_the_way[0] = 0
    horizon, gpus = grid.until.shape
    for step in range(horizon):
        for gpu in range(gpus):
            grid.until[step, gpu] = cluster.until[step, gpu]
    for pool in range(len(grid.load)):
        for step in range(horizon):
            grid.load[pool, step] = 0
        for shape in range(grid.no_fit.shape[1]):
            for step in range(horizon):
                grid.no_fit[pool, shape, step] = NEVER + 1


@merged
def _place(
    cluster: ClusterArrays,
    jobs: JobArrays,
    limits: LimitArrays,
    grid: Grid,
    usage: UsageArrays,
    schedule: Schedule,
    job: int,
) -> None:
    """Try the job's chosen size in each of its pools, and smaller sizes only if that fails."""
    schedule.start[job], schedule.declined[job] = WAITING, 0
    worth = 0.0
    for option in range(schedule.option[job], jobs.first_option[job] - 1, -1):
        for pool in range(len(grid.load)):
            if jobs.eligible[job, pool]:
                worth = _try_starts(cluster, jobs, limits, grid, usage, schedule, job, option, pool, worth)
        if schedule.start[job] != WAITING:
            return


@merged
def _try_starts(
    cluster: ClusterArrays,
    jobs: JobArrays,
    limits: LimitArrays,
    grid: Grid,
    usage: UsageArrays,
    schedule: Schedule,
    job: int,
    option: int,
    pool: int,
    worth: float,
) -> float:
    """Take the start at which the job gains most, if that is more than `worth`. Returns the best gain."""
    horizon, size, avoid_services = len(grid.until), jobs.size[option], schedule.avoid_services[0]
    shape, is_limited = jobs.shape[option], len(limits.team) > 0
    low, high = cluster.first_node[pool], cluster.first_node[pool + 1]
    start = counted = max(jobs.release[job], _earliest_start(limits, usage, job) if is_limited else 0)
    # `grid.toll` is known up to `counted`, and the pool has room from `start` up to there.
    grid.toll[min(start, horizon)] = paid = 0.0
    while start < horizon and jobs.gain[option, pool, start] > worth:
        true_end = min(start + jobs.steps[option, pool], cluster.reach)
        end = min(true_end, horizon)
        full = _last_full_step(cluster, grid, pool, size, counted, end)
        if full >= counted:
            start = counted = full + 1
            grid.toll[counted] = paid = 0.0
            continue
        for step in range(max(counted, 0), end):
            grid.toll[step + 1] = paid = paid + _squeeze(cluster, grid, pool, step, size)
        counted = end
        gain, toll = jobs.gain[option, pool, start], paid - grid.toll[start]
        if gain - toll <= worth:
            schedule.declined[job] = 1
        elif true_end < grid.no_fit[pool, shape, start]:
            gain -= _borrowing(limits, usage, job, size, start, end) if is_limited else 0.0
            request = BlockRequest(low, high, size, jobs.per_node[option], start, end, avoid_services)
            if gain - toll <= worth:
                pass  # Borrowing costs too much, which says nothing of whether there is a block.
            elif (
                not is_limited or _open_nodes(cluster, limits, usage, grid.barred, job, pool, start, true_end)
            ) and find_block(cluster, grid, pool, request):
                worth = gain - toll
                schedule.start[job], schedule.pool[job], schedule.taken[job] = start, pool, option
                schedule.net[job] = gain
                for slot in range(size):
                    schedule.gpus[jobs.first_slot[job] + slot] = grid.block[slot]
            else:
                grid.no_fit[pool, shape, start] = true_end
        start += 1
    return worth


@inlined
def _last_full_step(cluster: ClusterArrays, grid: Grid, pool: int, size: int, start: int, end: int) -> int:
    """The last of these steps in which the pool lacks that many GPUs, or else one before them."""
    step = end - 1
    while step >= max(start, 0) and grid.load[pool, step] + size <= cluster.free[pool, step]:
        step -= 1
    return step


@inlined
def _squeeze(cluster: ClusterArrays, grid: Grid, pool: int, step: int, size: int) -> float:
    short = grid.load[pool, step] - cluster.spare[pool, step]
    if short + size <= 0:
        return 0.0
    price: float = cluster.squeeze[pool, step, short + size] - cluster.squeeze[pool, step, max(0, short)]
    return price


@inlined
def _occupy(cluster: ClusterArrays, jobs: JobArrays, grid: Grid, schedule: Schedule, job: int) -> None:
    option, pool, start = schedule.taken[job], max(schedule.pool[job], 0), max(schedule.start[job], 0)
    size, end = jobs.size[option], min(start + jobs.steps[option, pool], len(grid.until))
    for slot in range(jobs.first_slot[job], jobs.first_slot[job] + size):
        gpu = max(schedule.gpus[slot], 0)
        grid.in_the_way[0] += cluster.wanted[end, gpu] - cluster.wanted[start, gpu]
        for step in range(start, end):
            grid.until[step, gpu] = step
        step = start - 1
        while step >= 0 and grid.until[step, gpu] > start:
            grid.until[step, gpu] = start
            step -= 1
    for step in range(start, end):
        grid.load[pool, step] += size


@kernel
def _clear_usage(limits: LimitArrays, usage: UsageArrays) -> None:
    for step in range(len(limits.room)):
        for node in range(limits.room.shape[1]):
            for resource in range(limits.room.shape[2]):
                usage.room[step, node, resource] = limits.room[step, node, resource]
    for team in range(len(limits.held)):
        for step in range(limits.held.shape[1]):
            usage.held[team, step] = limits.held[team, step]
    for job in range(len(usage.end)):
        usage.end[job] = NOBODY


@kernel
def _pull_forward(limits: LimitArrays, usage: UsageArrays, schedule: Schedule, position: int) -> None:
    """Reorder until the job in this position comes after no job that has yet to have its turn."""
    order = schedule.order
    link = limits.first_link[order[position]]
    while link < limits.first_link[order[position] + 1]:
        earlier = limits.after[link]
        link += 1
        if usage.end[earlier] == NOBODY:
            place, moved = position, earlier
            while order[place] != earlier:
                order[place], moved = moved, order[place]
                place += 1
            order[place] = moved
            link = limits.first_link[earlier]
    usage.end[order[position]] = NEVER


@kernel
def _earliest_start(limits: LimitArrays, usage: UsageArrays, job: int) -> int:
    start = 0
    for link in range(limits.first_link[job], limits.first_link[job + 1]):
        start = max(start, usage.end[limits.after[link]])
    return start


@kernel
def _borrowing(limits: LimitArrays, usage: UsageArrays, job: int, size: int, start: int, end: int) -> float:
    """What the job adds to its team's cost of borrowing. Infinite if that takes the team over its cap."""
    team, cost = limits.team[job], 0.0
    if team == NOBODY:
        return cost
    for step in range(start, end):
        held = usage.held[team, step] + size
        if held > limits.most[team]:
            return math.inf
        cost += limits.borrowing[step] * min(size, max(0, held - limits.quota[team]))
    return cost


@kernel
def _open_nodes(
    cluster: ClusterArrays,
    limits: LimitArrays,
    usage: UsageArrays,
    barred: Ints,
    job: int,
    pool: int,
    start: int,
    end: int,
) -> int:
    """Bar the nodes that the job may not use, that close too soon, or that lack room. Count the others."""
    count = 0
    for node in range(cluster.first_node[pool], cluster.first_node[pool + 1]):
        is_barred = not limits.nodes[limits.choice[job], node] or cluster.open_until[start, node] < end
        for resource in range(limits.room.shape[2]):
            need, step = limits.need[job, resource], start
            while need > 0 and not is_barred and step < min(end, len(usage.room)):
                is_barred = need > usage.room[step, node, resource] + ROUNDING
                step += 1
        barred[node] = is_barred
        count += not is_barred
    return count


@kernel
def _use(
    cluster: ClusterArrays,
    jobs: JobArrays,
    limits: LimitArrays,
    usage: UsageArrays,
    schedule: Schedule,
    job: int,
) -> None:
    option, start, node = schedule.taken[job], schedule.start[job], NOBODY
    end = usage.end[job] = min(start + jobs.steps[option, schedule.pool[job]], len(cluster.until))
    # In a block, the GPUs of a node lie side by side.
    for slot in range(jobs.first_slot[job], jobs.first_slot[job] + jobs.size[option]):
        if cluster.node[schedule.gpus[slot]] != node:
            node = cluster.node[schedule.gpus[slot]]
            for resource in range(limits.room.shape[2]):
                for step in range(start, end):
                    usage.room[step, node, resource] -= limits.need[job, resource]
    if limits.team[job] != NOBODY:
        for step in range(start, end):
            usage.held[limits.team[job], step] += jobs.size[option]
