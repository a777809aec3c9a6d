"""The problem in counts: how many GPUs each workload has, and not which. Every legal plan is legal here."""

from dataclasses import dataclass

import numpy as np

from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.score import job_value
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.kernels.arrays import Jobs
from gpuplan.planning.layout import Layout, ints


@dataclass(frozen=True, slots=True)
class Choices:
    """Ways to start a job, one in each position of the arrays."""

    job: Ints
    option: Ints
    pool: Ints
    start: Ints

    def where(self, chosen: Ints) -> "Choices":
        return Choices(self.job[chosen], self.option[chosen], self.pool[chosen], self.start[chosen])


class Relaxation:
    """`fewest` and `most` are the GPUs that each service's band and swap cap let it hold in each step."""

    def __init__(self, problem: Problem, layout: Layout, waiting: list[Job], jobs: Jobs) -> None:
        self.problem, self.pools, self.waiting, self.jobs = problem, layout.pools, waiting, jobs
        horizon, services = problem.horizon_steps, problem.services
        is_free = np.arange(horizon)[:, None] >= layout.busy_until
        self.capacity: Ints = np.array([is_free[:, span].sum(axis=1) for span in layout.spans])
        self.held = ints(map(len, layout.holdings))
        self.fewest, self.most = np.zeros((2, len(services), horizon), np.int64)
        for number, (service, held) in enumerate(zip(services, self.held, strict=True)):
            reach = np.cumsum([service.swaps_allowed(step) for step in range(horizon)])
            self.fewest[number] = np.maximum(min(service.min_gpus, held), held - reach)
            self.most[number] = np.minimum(max(service.max_gpus, held), held + reach)
        self.constant = sum(
            job_value(problem, job, len(job.holding), 0)
            if job.holding
            else -job.wait_cost * horizon * problem.step_hours
            for job in problem.jobs
        )
        self.choices = self._choices(layout)

    def profits(self, prices: Floats) -> Floats:
        """What each choice gains if it rents its GPUs at `prices[pool, step]`."""
        choices, jobs = self.choices, self.jobs
        rent = np.pad(prices.cumsum(axis=1), ((0, 0), (1, 0)))
        end = np.minimum(choices.start + jobs.steps[choices.option], self.problem.horizon_steps)
        paid = jobs.size[choices.option] * (rent[choices.pool, end] - rent[choices.pool, choices.start])
        return np.asarray(jobs.gain[choices.option, choices.start] - paid)

    def best_profits(self, profits: Floats) -> Floats:
        best = np.zeros(len(self.waiting))
        np.maximum.at(best, self.choices.job, profits)
        return best

    def bound_at(self, prices: Floats) -> float:
        """No plan scores more than the rent of every GPU plus each workload's best profit, at any prices ≥ 0.

        It leaves out risk, which only ever costs.
        """
        problem = self.problem
        total = self.constant + (prices * self.capacity).sum() + self.best_profits(self.profits(prices)).sum()
        for service, fewest, most in zip(problem.services, self.fewest, self.most, strict=True):
            price, demand = prices[self.pools.index(service.pool)], np.array(service.demand)
            penalty = problem.penalty * service.priority * problem.step_hours
            held = np.where(price < penalty, demand.clip(fewest, most), fewest)
            total -= (price * held + penalty * np.maximum(0, demand - held)).sum()
        return float(total)

    def _choices(self, layout: Layout) -> Choices:
        jobs, pools = self.jobs, range(len(layout.pools))
        job_of = np.repeat(np.arange(len(self.waiting)), np.diff(jobs.first_option))
        options = zip(job_of.tolist(), jobs.size.tolist(), strict=True)
        fits = [layout.fits(self.waiting[job], size, pool) for job, size in options for pool in pools]
        is_released = np.arange(self.problem.horizon_steps) >= jobs.release[job_of, None, None]
        option, pool, start = np.nonzero(np.array(fits, bool).reshape(-1, len(pools), 1) & is_released)
        return Choices(job_of[option], option, pool, start)
