"""The heuristic's starts after step 0: each class in turn takes the periods that cost it least."""

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np

from gpuplan.model.units import Floats
from gpuplan.optimizer.live.problem import JobClass, LiveProblem, Load, Option, PoolCapacity, Schedule

# A class is placed in at least this many batches, since each one raises the price of the next.
BATCHES = 3
# A job may overfill a period by this many GPUs, or the far tail of one run time would block all others.
SLACK = 0.25
_UNLIMITED: Floats = np.full(1, np.inf)


def with_later_starts(problem: LiveProblem, step_0: Schedule, order: Iterable[JobClass]) -> Schedule:
    """The schedule, completed for the jobs that its step 0 leaves waiting."""
    loads, headroom = problem.loads(step_0), problem.headroom_after(step_0)
    schedule = replace(step_0, starts={option: jobs.copy() for option, jobs in step_0.starts.items()})
    for job_class in order:
        left = round(schedule.to_start(job_class))
        batch = -(-left // BATCHES)
        while left > 0 and job_class.options:
            allowed = reduce(np.minimum, (headroom[limit] / n for limit, n in job_class.usage), _UNLIMITED)
            offers = [
                _cheapest_start(
                    option, problem.pools[option.pool], loads[option.pool], allowed, min(batch, left)
                )
                for option in job_class.options
            ]
            (cost, period, jobs), option = min(
                zip(offers, job_class.options, strict=True), key=lambda o: o[0]
            )
            if cost >= job_class.cost_of_never:
                break
            schedule.starts.setdefault(option, np.zeros(len(option.costs)))[period] += jobs
            loads[option.pool].held[:] += jobs * option.load.held[period]
            loads[option.pool].firm[:] += jobs * option.load.firm[period]
            for limit, amount in job_class.usage:
                headroom[limit] -= jobs * amount / option.gpus * option.load.held[period]
            left -= jobs
    return schedule


def _cheapest_start(
    option: Option, pool: PoolCapacity, load: Load, allowed: Floats, most: int
) -> tuple[float, int, int]:
    """The cost for each job, the period, and how many of `most` jobs have room in it.

    `allowed` is how many more jobs of its class the usage limits let run in each period.
    """
    first = option.first_period
    room = np.maximum(np.minimum(pool.room - load.held, allowed * option.gpus), 0) + SLACK
    jobs: Floats = np.floor(1 / np.maximum((option.load.held[first:] / room).max(axis=1), 1 / (most + 0.5)))
    if not len(fitting := np.flatnonzero(jobs)):
        return np.inf, first, 0
    jobs, periods = jobs[fitting], first + fitting
    added = pool.cost(load.firm + jobs[:, None] * option.load.firm[periods]) - pool.cost(load.firm)
    costs = option.costs[periods] + added.sum(axis=1) / jobs
    best = int(costs.argmin())
    return float(costs[best]), int(periods[best]), int(jobs[best])
