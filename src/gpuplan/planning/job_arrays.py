"""Waiting jobs as arrays. Rules become eligible pools, allowed starts and a gain for each start."""

from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from gpuplan.domain.charges import late_cost, price_shares
from gpuplan.domain.problem import Job, Problem, acceleration
from gpuplan.domain.survival import KNOT_SECONDS, KNOTS_PER_DOUBLING
from gpuplan.domain.teams import fair_weights
from gpuplan.domain.units import HOUR, Floats
from gpuplan.planning.kernels.arrays import Jobs, Risk
from gpuplan.planning.layout import Layout, admits, firsts, has_block, ints

Option = tuple[Job, int]

# A job that is worth nothing still runs where it costs nothing.
LEAST_GAIN = 1e-12
_CERTAIN = np.full(len(KNOT_SECONDS), -1.0)
_needs = attrgetter(
    "gpus", "min_gpus", "max_gpus", "gpus_per_node", "pools", "gpu_memory_gb", "nodes", "cpus", "memory_gb"
)


def job_arrays(problem: Problem, layout: Layout) -> tuple[list[Job], Jobs, Risk]:
    """Leaves out jobs that are running, cannot start within the horizon, or fit nowhere."""
    jobs, sizes = _startable(problem, layout)
    options = [(job, size) for job, fitting in zip(jobs, sizes, strict=True) for size in fitting]
    pools = [problem.pool(name) for name in layout.pools]
    speeds = np.array([pool.speed for pool in pools], float)
    faster = np.array([acceleration(job.gpus, size, job.speedup) for job, size in options])[:, None] * speeds
    hours = np.array([job.hours for job, _ in options], float)[:, None] / faster
    steps = np.maximum(np.ceil(hours / problem.step_hours - 1e-9), 1)
    gain = _gains(problem, layout, options, hours)
    _charge_lateness(problem, options, steps, gain)
    per_node = [min(job.gpus_per_node or 0, size) for job, size in options]
    shapes: dict[object, int] = {}
    keys = ((size, job.gpus_per_node, job.nodes, job.cpus, job.memory_gb) for job, size in options)
    eligible = ints(
        job.may_use(pool.name) and pool.has_memory(job.gpu_memory_gb) for job in jobs for pool in pools
    )
    arrays = Jobs(
        first_option=firsts(map(len, sizes)),
        first_slot=firsts(fitting[-1] for fitting in sizes),
        release=ints(_release(layout, job) for job in jobs),
        eligible=eligible.reshape(len(jobs), len(speeds)),
        size=ints(size for _, size in options),
        per_node=ints(per_node),
        steps=np.minimum(steps, layout.reach).astype(np.int64),
        shape=ints(shapes.setdefault(key, len(shapes)) for key in keys),
        gain=gain,
    )
    return jobs, arrays, _risk(problem, layout, jobs, hours, faster)


def allowed_starts(layout: Layout, waiting: Sequence[Job], jobs: Jobs) -> NDArray[np.bool_]:
    """[option, pool, start]: whether the job is released, and would find a block if no other job ran."""
    job_of = np.arange(len(waiting)).repeat(np.diff(jobs.first_option))
    starts = np.arange(layout.problem.horizon_steps)
    allowed = np.zeros(jobs.gain.shape, np.bool_)
    known: dict[object, list[bool]] = {}
    for option, (number, size) in enumerate(zip(job_of.tolist(), jobs.size.tolist(), strict=True)):
        for pool, steps in enumerate(jobs.steps[option].tolist()):
            if not layout.fits(waiting[number], size, pool):
                continue
            key = jobs.shape[option], pool, steps
            if layout.problem.maintenance and key not in known:
                known[key] = _misses_windows(layout, waiting[number], size, pool, steps)
            allowed[option, pool] = known.get(key, True)
    return allowed & (starts >= jobs.release[job_of, None, None])


def cost_of_leaving(problem: Problem, job: Job, cluster_gpus: int) -> float:
    """What a job that is left waiting pays for its deadline. Every gain counts it as saved."""
    end = problem.horizon_steps + problem.run_steps(job, job.sizes()[0])
    return late_cost(job, cluster_gpus) if job.deadline_step is not None and end > job.deadline_step else 0.0


def _misses_windows(layout: Layout, job: Job, size: int, pool: int, steps: int) -> list[bool]:
    nodes = [n for n in range(*layout.first_node[pool : pool + 2]) if admits(layout.nodes[n], job)]
    ends = np.minimum(np.arange(len(layout.open_until)) + steps, layout.reach)
    rows = [tuple(np.compress(row, nodes).tolist()) for row in layout.open_until[:, nodes] >= ends[:, None]]
    fits = {row: has_block([layout.nodes[node] for node in row], job, size) for row in set(rows)}
    return [fits[row] for row in rows]


def _release(layout: Layout, job: Job) -> int:
    if not job.after:
        return max(0, job.release_step)
    if not layout.stops.keys().isdisjoint(job.after):
        return layout.problem.horizon_steps
    return max(job.release_step, *(layout.ends.get(earlier, 0) for earlier in job.after))


def _startable(problem: Problem, layout: Layout) -> tuple[list[Job], list[list[int]]]:
    """The jobs that might start, and the sizes at which each fits."""
    pools = range(len(layout.pools))
    sizes: dict[str, list[int]] = {}
    known: dict[object, list[int]] = {}
    for job in problem.jobs:
        if not job.holding and _release(layout, job) < problem.horizon_steps:
            if (key := _needs(job)) not in known:
                known[key] = [size for size in job.sizes() if any(layout.fits(job, size, p) for p in pools)]
            if known[key]:
                sizes[job.id] = known[key]
    if any(job.after for job in problem.jobs):
        sizes = {job_id: sizes[job_id] for job_id in _reachable(problem, set(sizes))}
    jobs = [job for job in problem.jobs if job.id in sizes]
    return jobs, [sizes[job.id] for job in jobs]


def _reachable(problem: Problem, startable: set[str]) -> list[str]:
    """Those that wait for no job that cannot start, and are in no cycle."""
    waiting = {job.id: job for job in problem.jobs if not job.holding}
    sorter = TopologicalSorter({name: waiting.keys() & job.after for name, job in waiting.items()})
    with suppress(CycleError):  # It still hands out every job that the cycle does not block.
        sorter.prepare()
    reached: list[str] = []
    while ready := startable.intersection(sorter.get_ready()):
        reached += ready
        sorter.done(*ready)
    return reached


def _gains(problem: Problem, layout: Layout, options: Sequence[Option], hours: Floats) -> Floats:
    """`domain.score.job_value` for every option, pool and start, plus the waiting saved."""
    horizon, edges = problem.horizon_steps, np.arange(problem.horizon_steps + 1)
    starts, weights = edges[:-1], problem.decay**edges
    worked = np.concatenate(([0.0], weights[:-1].cumsum())) * problem.step_hours
    weighted_hours = np.interp(starts + hours[:, :, None] / problem.step_hours, edges, worked) - worked[:-1]
    work = np.array([job.priority * job.gpus * job.hours for job, _ in options], float)
    rate = work[:, None] / np.maximum(hours, 1e-300)
    if problem.teams or problem.pools:
        fair, shares = fair_weights(problem.teams), price_shares(problem)
        rate *= np.array([fair.get(job.team, 1.0) for job, _ in options])[:, None]
        rate *= [1 - shares.get(pool, 0.0) for pool in layout.pools]
    gain = rate[:, :, None] * weighted_hours
    if any(wait_cost := [job.wait_cost for job, _ in options]):
        gain += np.array(wait_cost, float)[:, None, None] * ((horizon - starts) * problem.step_hours)
    return np.asarray(np.maximum(gain, LEAST_GAIN))


def _charge_lateness(problem: Problem, options: Sequence[Option], steps: Floats, gain: Floats) -> None:
    gpus = sum(node.gpus for node in problem.nodes)
    for option, (job, _) in enumerate(options):
        if job.deadline_step is not None:
            is_late = np.arange(problem.horizon_steps) + steps[option, :, None] > job.deadline_step
            gain[option] += cost_of_leaving(problem, job, gpus) - late_cost(job, gpus) * is_late


def _risk(problem: Problem, layout: Layout, jobs: Sequence[Job], hours: Floats, faster: Floats) -> Risk:
    if problem.risk is None:
        none = np.zeros((0, 0))
        return Risk(np.zeros((len(layout.pools), 0, 2)), none, none, none, none, none)
    periods, tables = problem.risk.hours, problem.risk.cost
    cost = np.zeros((len(layout.pools), len(periods), max([2, *(t.shape[1] for t in tables.values())])))
    for number, pool in enumerate(layout.pools):
        if pool in tables and (width := tables[pool].shape[1]) > 1:
            table, beyond = tables[pool], np.arange(1, cost.shape[2] - width + 1)
            cost[number, :, :width] = table
            cost[number, :, width:] = table[:, -1:] + (table[:, -1:] - table[:, -2:-1]) * beyond
    elapsed = periods - np.arange(problem.horizon_steps)[:, None] * float(problem.step_hours)
    curves = [_CERTAIN if job.survival is None else job.survival.chances for job in jobs]
    return Risk(
        cost=cost,
        elapsed=elapsed,
        knot=np.log2(np.maximum(elapsed * HOUR, 1e-30)) * KNOTS_PER_DOUBLING,
        curve=np.array(curves, float).reshape(len(jobs), len(KNOT_SECONDS)),
        hours=hours,
        shift=np.log2(faster) * KNOTS_PER_DOUBLING,
    )
