"""Local search over the order and the sizes of jobs."""

import math

from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.heuristic.kernels.arrays import (
    WAITING,
    ClusterArrays,
    Grid,
    JobArrays,
    LimitArrays,
    Routes,
    Schedule,
    ServiceArrays,
    UsageArrays,
)
from gpuplan.optimizer.heuristic.kernels.builder import build, counted_shortfall
from gpuplan.optimizer.heuristic.kernels.jit import entry_point, inlined, kernel
from gpuplan.optimizer.heuristic.kernels.router import route

TIE = 1e-9

# A random draw below each of these picks that kind of move, and a higher one swaps two jobs.
FLIP, RESIZE, RESIZE_AND_MOVE, MOVE = 0.03, 0.25, 0.35, 0.75


@entry_point
def search(
    cluster: ClusterArrays,
    jobs: JobArrays,
    limits: LimitArrays,
    services: ServiceArrays,
    grid: Grid,
    usage: UsageArrays,
    routes: Routes,
    best: Schedule,
    current: Schedule,
    trial: Schedule,
    kept: int,
    draws: Floats,
    undisturbed: float,
    temperature: float,
) -> float:
    """Build `best` after its first `kept` jobs, try a move for each row of `draws`, and leave it in `grid`.

    Returns its worth: what its jobs gain, less the price of all unmet demand.
    `undisturbed` is that price with no job started, or NaN if this call is to find it. A move that loses
    up to `temperature` may be accepted at first, and none that loses anything at the end.
    """
    gain = build(cluster, jobs, limits, grid, usage, best, kept)
    best_worth = worth = gain - _unmet(cluster, services, grid, routes, undisturbed)
    _copy(best, current)
    for move in range(len(draws)):
        _copy(current, trial)
        kept = _mutate(jobs, trial, draws, move)
        least = worth - TIE - temperature * (1 - move / len(draws)) * draws[move, 3]
        trial_gain = build(cluster, jobs, limits, grid, usage, trial, kept)
        # Routing is the dear part, and counts alone rule out most moves.
        if trial_gain - counted_shortfall(cluster, grid) - undisturbed < least:
            continue
        if not _is_placed_alike(trial, current):
            trial_worth = trial_gain - _unmet(cluster, services, grid, routes, undisturbed)
            if trial_worth < least:
                continue
            worth = trial_worth
        _copy(trial, current)
        if worth > best_worth + TIE:
            best_worth = worth
            _copy(trial, best)
    if len(draws):
        build(cluster, jobs, limits, grid, usage, best, len(best.order))
        _unmet(cluster, services, grid, routes, undisturbed)
    return best_worth


@inlined
def _unmet(
    cluster: ClusterArrays, services: ServiceArrays, grid: Grid, routes: Routes, undisturbed: float
) -> float:
    """Services keep the routes that they would have with no job started, unless a job is in their way."""
    if grid.in_the_way[0] or math.isnan(undisturbed):
        return route(cluster, services, grid, routes)
    return undisturbed


@kernel
def _mutate(jobs: JobArrays, schedule: Schedule, draws: Floats, move: int) -> int:
    """Make one random change, and return how many jobs at the head of the order it cannot affect."""
    order, kind = schedule.order, draws[move, 0]
    here, there = int(draws[move, 1] * len(order)), int(draws[move, 2] * len(order))
    job = order[here]
    first, sizes = jobs.first_option[job], jobs.first_option[job + 1] - jobs.first_option[job]
    if kind < FLIP:
        schedule.avoid_services[0] = 1 - schedule.avoid_services[0]
        return 0
    if kind < RESIZE_AND_MOVE and sizes > 1:
        other = schedule.option[job] - first + 1 + int(draws[move, 2] * (sizes - 1))
        schedule.option[job] = first + other % sizes
        if kind < RESIZE:
            return here
    if kind > MOVE:
        order[here], order[there] = order[there], job
        return min(here, there)
    if schedule.start[job] == WAITING:
        there = int(draws[move, 2] * here)
    direction = 1 if there > here else -1
    for position in range(here, there, direction):
        order[position] = order[position + direction]
    order[there] = job
    return min(here, there)


@kernel
def _is_placed_alike(one: Schedule, other: Schedule) -> bool:
    return _equal(one.start, other.start) and _equal(one.taken, other.taken) and _equal(one.gpus, other.gpus)


@kernel
def _equal(one: Ints, other: Ints) -> bool:
    index = 0
    while index < len(one) and one[index] == other[index]:
        index += 1
    return index == len(one)


@inlined
def _copy(source: Schedule, target: Schedule) -> None:
    for job in range(len(source.order)):
        target.order[job], target.option[job] = source.order[job], source.option[job]
        target.start[job] = source.start[job]
        target.pool[job], target.taken[job] = source.pool[job], source.taken[job]
        target.declined[job], target.net[job] = source.declined[job], source.net[job]
    target.avoid_services[0] = source.avoid_services[0]
    for slot in range(len(source.gpus)):
        target.gpus[slot] = source.gpus[slot]
