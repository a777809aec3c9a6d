"""The fast planner: build from a promising order, then search a bounded number of moves."""

from collections.abc import Iterator

import numpy as np

from gpuplan.domain.plan import Proposal
from gpuplan.domain.units import Ints
from gpuplan.planning.layout import ints
from gpuplan.planning.workspace import Solution, Workspace

SEED = 0
HEAT = 0.05


def solve_fast(space: Workspace, proposal: Proposal | None, moves: int | None) -> Solution:
    best = max((build(space, *start) for start in _starts(space, proposal)), key=lambda s: s.worth)
    return improve(space, best, default_moves(space) if moves is None else moves)


def build(space: Workspace, order: Ints, option: Ints) -> Solution:
    """Let jobs displace services, unless moving the services costs more than that gains."""
    bold = space.solve(order, option, polite=False)
    if bold.worth >= bold.counted - 1e-6:
        return bold
    return max(bold, space.solve(order, option, polite=True), key=lambda solution: solution.worth)


def improve(space: Workspace, solution: Solution, moves: int, seed: int = SEED) -> Solution:
    if moves <= 0 or not space.waiting:
        return solution
    heat = HEAT * float(solution.schedule.net.mean())
    return space.improve(solution, np.random.default_rng(seed).random((moves, 4)), heat)


def default_moves(space: Workspace) -> int:
    jobs = len(space.waiting)
    return min(40 * jobs, max(30, 20_000 // max(jobs, 1)))


def _starts(space: Workspace, proposal: Proposal | None) -> Iterator[tuple[Ints, Ints]]:
    jobs = space.jobs
    smallest, largest = jobs.first_option[:-1], jobs.first_option[1:] - 1
    steps = np.minimum(jobs.steps[smallest], space.problem.horizon_steps - jobs.release)
    density = jobs.gain[smallest, jobs.release] / (jobs.size[smallest] * steps)
    order = np.argsort(-density, kind="stable")
    if proposal is not None:
        yield _follow(space, proposal, order)
        return
    yield order, smallest
    if len(jobs.size) > len(order):
        yield order, largest


def _follow(space: Workspace, proposal: Proposal, default_order: Ints) -> tuple[Ints, Ints]:
    numbers = {job.id: number for number, job in enumerate(space.waiting)}
    named = [numbers[job_id] for job_id in proposal.order if job_id in numbers]
    option, sizes = space.jobs.first_option.tolist(), space.jobs.size.tolist()
    for number, job in enumerate(space.waiting):
        allowed = sizes[option[number] : option[number + 1]]
        if (size := proposal.sizes.get(job.id)) in allowed:
            option[number] += allowed.index(size)
    return ints(dict.fromkeys(named + default_order.tolist())), ints(option[:-1])
