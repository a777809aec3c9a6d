"""The rules that depend on the jobs placed before: CPUs and memory, teams' GPUs, and dependencies."""

import math

from gpuplan.domain.units import Ints
from gpuplan.planning.kernels.arrays import NEVER, NOBODY, Cluster, Jobs, Limits, Schedule, Usage
from gpuplan.planning.kernels.jit import kernel

ROUNDING = 5e-10  # Half of what the checker allows, since the sums are taken in another order.


@kernel
def clear_usage(limits: Limits, usage: Usage) -> None:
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
def pull_forward(limits: Limits, usage: Usage, schedule: Schedule, position: int) -> None:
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
def earliest_start(limits: Limits, usage: Usage, job: int) -> int:
    start = 0
    for link in range(limits.first_link[job], limits.first_link[job + 1]):
        start = max(start, usage.end[limits.after[link]])
    return start


@kernel
def borrowing(limits: Limits, usage: Usage, job: int, size: int, start: int, end: int) -> float:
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
def open_nodes(
    cluster: Cluster, limits: Limits, usage: Usage, barred: Ints, job: int, pool: int, start: int, end: int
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
def use(cluster: Cluster, jobs: Jobs, limits: Limits, usage: Usage, schedule: Schedule, job: int) -> None:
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
