"""The heuristic: build from a promising order, then search a bounded number of moves."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.gpu_index import ints
from gpuplan.optimizer.heuristic.kernels.pricing import Market, find_prices
from gpuplan.optimizer.heuristic.workspace import Solution, Workspace

SEED = 0
TEMPERATURE_SHARE = 0.05  # The loss that a move may make at first, as a share of the mean job's gain.
MOST_MOVES = 100
MOST_PLACEMENTS = 10_000
PRICE_ROUNDS = 40

# Big blocks are the hard ones to fit, so they go ahead of their turn by this many steps for each doubling.
LEADS = (1.0, 2.0, 0.5, 3.0, 1.5, 5.0)
JOBS_FOR_EACH_LEAD = 16


class SizedOrder(NamedTuple):
    """An order of jobs by id, and their sizes. Unlike a schedule, it holds in any workspace of a problem."""

    order: tuple[str, ...]
    sizes: Mapping[str, int]


def solve_fast(space: Workspace) -> Solution:
    """Build a plan from a promising order of jobs, and search a fixed number of moves for a better one.

    1. Find a price for a GPU in each step, at which the jobs' own best choices about fill the cluster.
    2. Place the jobs in the order that this gives. Each takes the start that gains most, net of shortfall.
    3. Give the services what is left. One takes a GPU only if its swap cap lets it leave before a job comes.
    4. Move, swap and resize jobs, and keep the best plan.

    The planner then tries stopping checkpointable jobs, for a service that falls short or a team within its
    quota. The GPUs of a service's `min_gpus` move only to avoid maintenance. No clock is read, so a problem
    always gets the same plan.
    """
    best = max((build(space, *start) for start in _starts(space)), key=lambda solution: solution.worth)
    return improve(space, best, default_moves(space))


def build(space: Workspace, order: Ints, option: Ints) -> Solution:
    """Build with jobs displacing services and without, and keep the better."""
    both = (space.solve(order, option, avoid_services) for avoid_services in (False, True))
    return max(both, key=lambda solution: solution.worth)


def build_in_order(space: Workspace, given: SizedOrder) -> Solution:
    """Build with no search. Jobs that `given` does not name follow, and unknown ids and sizes are ignored."""
    numbers = {job.id: number for number, job in enumerate(space.waiting)}
    named = [numbers[job_id] for job_id in given.order if job_id in numbers]
    others = (-_density(space)).argsort(kind="stable").tolist()
    option, sizes = space.jobs.first_option.tolist(), space.jobs.size.tolist()
    for number, job in enumerate(space.waiting):
        allowed = sizes[option[number] : option[number + 1]]
        if (size := given.sizes.get(job.id)) in allowed:
            option[number] += allowed.index(size)
    return build(space, ints(dict.fromkeys(named + others)), ints(option[:-1]))


def improve(space: Workspace, solution: Solution, moves: int, seed: int = SEED) -> Solution:
    if moves <= 0 or not space.waiting:
        return solution
    temperature = TEMPERATURE_SHARE * float(solution.schedule.net.mean())
    return space.improve(solution, np.random.default_rng(seed).random((moves, 4)), temperature)


def default_moves(space: Workspace) -> int:
    """A move rebuilds much of the plan, so large problems get few. GPU prices start those near the best."""
    return min(MOST_MOVES, MOST_PLACEMENTS // max(1, len(space.waiting)))


def market_of(space: Workspace, rounds: int) -> Market:
    jobs, (pools, horizon) = space.jobs, space.cluster.spare.shape
    guess = float(_density(space).mean()) if space.waiting else 0.0
    market = Market(
        price=np.full((pools, horizon), guess),
        rent=np.zeros((pools, horizon + 1)),
        change=np.zeros((pools, horizon + 1)),
        start=np.zeros(len(space.waiting)),
        votes=np.zeros(len(jobs.size)),
    )
    find_prices(jobs, np.maximum(space.cluster.spare, 0), market, rounds)
    return market


def _density(space: Workspace) -> Floats:
    """What each job gains for each GPU and step that it takes, at its smallest and earliest."""
    jobs, smallest = space.jobs, space.jobs.first_option[:-1]
    steps = np.minimum(jobs.steps[smallest], space.problem.horizon_steps - jobs.release[:, None])
    by_pool = jobs.gain[smallest, :, jobs.release] / (jobs.size[smallest, None] * steps)
    return np.asarray((by_pool * jobs.eligible).max(axis=1, initial=0))


def _starts(space: Workspace) -> Iterator[tuple[Ints, Ints]]:
    jobs, density = space.jobs, _density(space)
    order, smallest = (-density).argsort(kind="stable"), jobs.first_option[:-1]
    yield order, smallest
    if len(jobs.size) > 1:
        market = market_of(space, PRICE_ROUNDS)
        job_of = np.arange(len(order)).repeat(jobs.first_option[1:] - smallest)
        option = np.lexsort((-market.votes, job_of))[smallest]
        for lead in LEADS[: 1 + len(order) // JOBS_FOR_EACH_LEAD]:
            yield np.lexsort((-density, market.start - lead * np.log2(jobs.size[option]))), option
