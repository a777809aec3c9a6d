"""Waiting jobs as arrays. Rules become eligible pools, allowed starts and a gain for each start."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gpuplan.domain.problem import Job, Problem, acceleration
from gpuplan.domain.survival import KNOT_SECONDS, KNOTS_PER_DOUBLING
from gpuplan.domain.units import HOUR, Floats
from gpuplan.planning.kernels.arrays import Jobs, Risk
from gpuplan.planning.layout import Layout, ints

Option = tuple[Job, int]

# A job that is worth nothing still runs where it costs nothing.
LEAST_GAIN = 1e-12
_CERTAIN = np.full(len(KNOT_SECONDS), -1.0)


def job_arrays(problem: Problem, layout: Layout) -> tuple[list[Job], Jobs, Risk]:
    """Leaves out jobs that are running, are released after the horizon, or fit nowhere."""
    pools = range(len(layout.pools))
    jobs, sizes, eligible = [], [], []
    for job in problem.jobs:
        if not job.holding and job.release_step < problem.horizon_steps:
            fitting = [size for size in job.sizes() if any(layout.fits(job, size, pool) for pool in pools)]
            if fitting:
                jobs.append(job)
                sizes.append(fitting)
                eligible += [job.may_use(pool) for pool in layout.pools]
    options = [(job, size) for job, fitting in zip(jobs, sizes, strict=True) for size in fitting]
    hours = np.array([job.hours_on(size) for job, size in options], float)
    steps = np.ceil(hours / problem.step_hours - 1e-9).clip(1, problem.horizon_steps).astype(np.int64)
    per_node = [min(job.gpus_per_node or 0, size) for job, size in options]
    shapes: dict[tuple[int, int], int] = {}
    keys = zip((size for _, size in options), per_node, strict=True)
    arrays = Jobs(
        first_option=ints(accumulate(map(len, sizes), initial=0)),
        first_slot=ints(accumulate((fitting[-1] for fitting in sizes), initial=0)),
        release=ints(max(0, job.release_step) for job in jobs),
        eligible=ints(eligible).reshape(len(jobs), len(pools)),
        size=ints(size for _, size in options),
        per_node=ints(per_node),
        steps=steps,
        shape=ints(shapes.setdefault(key, len(shapes)) for key in keys),
        gain=_gains(problem, options, hours),
    )
    return jobs, arrays, _risk(problem, layout, jobs, options, hours)


def _gains(problem: Problem, options: Sequence[Option], hours: Floats) -> Floats:
    """`domain.score.job_value` for every option and start, plus the waiting saved."""
    horizon, starts = problem.horizon_steps, np.arange(problem.horizon_steps)
    weights = problem.decay ** np.arange(horizon + 1)
    worked = np.concatenate(([0.0], weights[:-1].cumsum())) * problem.step_hours
    ends = starts + hours[:, None] / problem.step_hours
    weighted_hours = np.interp(ends, np.arange(horizon + 1), worked) - worked[:-1]
    rate = np.array([job.priority * job.gpus * job.hours for job, _ in options]) / np.maximum(hours, 1e-300)
    wait_cost = np.array([job.wait_cost for job, _ in options], float)
    gain = rate[:, None] * weighted_hours + wait_cost[:, None] * ((horizon - starts) * problem.step_hours)
    return np.asarray(np.maximum(gain, LEAST_GAIN))


def _risk(
    problem: Problem, layout: Layout, jobs: Sequence[Job], options: Sequence[Option], hours: Floats
) -> Risk:
    if problem.risk is None:
        none = np.zeros((0, 0))
        return Risk(np.zeros((len(layout.pools), 0, 2)), none, none, none, hours, hours)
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
        shift=np.log2([acceleration(job.gpus, size, job.speedup) for job, size in options])
        * KNOTS_PER_DOUBLING,
    )
