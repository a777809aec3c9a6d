"""The problem in counts: how many GPUs each workload has, and not which. Every legal plan is legal here."""

from dataclasses import dataclass

import numpy as np

from gpuplan.model.cluster import fair_weights
from gpuplan.model.problem import Job, Problem
from gpuplan.model.score import job_value, stop_cost
from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.gpu_index import GpuIndex, ints
from gpuplan.optimizer.heuristic.job_arrays import allowed_starts, cost_of_leaving
from gpuplan.optimizer.heuristic.kernels.arrays import JobArrays


@dataclass(frozen=True, slots=True)
class Choices:
    """Ways to start a job, one in each position of the arrays."""

    job: Ints
    option: Ints
    pool: Ints
    start: Ints

    def where(self, chosen: Ints) -> "Choices":
        return Choices(self.job[chosen], self.option[chosen], self.pool[chosen], self.start[chosen])


@dataclass(frozen=True, slots=True)
class Counts:
    """A plan that stops no job. `held[service, step]` includes the GPUs `parked` under maintenance."""

    taken: Ints
    held: Ints
    parked: Ints


class Relaxation:
    """The choices and capacities that the MILP is built from.

    `gpu_index` must stop no job: here, stops are choices.
    """

    def __init__(self, problem: Problem, gpu_index: GpuIndex, waiting: list[Job], jobs: JobArrays) -> None:
        self.problem, self.pools, self.waiting, self.jobs = problem, gpu_index.pools, waiting, jobs
        horizon, services = problem.horizon_steps, problem.services
        self.open = gpu_index.capacity()
        self.capacity = self.open.copy()
        self.parking = np.zeros((len(services), horizon), np.int64)
        for number, (service, gpus) in enumerate(zip(services, gpu_index.holdings, strict=True)):
            pool = self.pools.index(service.pool)
            drained = [node for node in gpu_index.node[gpus] if gpu_index.nodes[node].state == "drained"]
            self.capacity[pool] += (~gpu_index.in_window[:, drained]).sum(axis=1)
            self.parking[number] = gpu_index.in_window[:, gpu_index.node[gpu_index.spans[pool]]].sum(axis=1)
        self.held = ints(map(len, gpu_index.holdings))
        self.fewest, self.most = np.zeros((2, len(services), horizon), np.int64)
        for number, (service, held) in enumerate(zip(services, self.held, strict=True)):
            reach = np.cumsum([service.swaps_allowed(step) for step in range(horizon)])
            self.fewest[number] = np.maximum(min(service.min_gpus, held), held - reach)
            self.most[number] = np.minimum(max(service.max_gpus, held), held + reach)
        self.constant = _worth_of_starting_nothing(problem)
        option, pools, start = np.nonzero(allowed_starts(gpu_index, waiting, jobs))
        job_of = np.repeat(np.arange(len(waiting)), np.diff(jobs.first_option))
        self.choices = Choices(job_of[option], option, pools, start)
        self.stoppables = _stoppables(problem, gpu_index)

    def profits(self, prices: Floats) -> Floats:
        """What each choice gains if it rents its GPUs at `prices[pool, step]`."""
        choices, jobs = self.choices, self.jobs
        rent = np.pad(prices.cumsum(axis=1), ((0, 0), (1, 0)))
        end = np.minimum(choices.start + jobs.steps[choices.option, choices.pool], self.problem.horizon_steps)
        paid = jobs.size[choices.option] * (rent[choices.pool, end] - rent[choices.pool, choices.start])
        return np.asarray(jobs.gain[choices.option, choices.pool, choices.start] - paid)

    def best_profits(self, profits: Floats) -> Floats:
        best = np.zeros(len(self.waiting))
        np.maximum.at(best, self.choices.job, profits)
        return best

    def bound_at(self, prices: Floats) -> float:
        """No plan scores more than the rent of every GPU plus each workload's best profit, at any prices ≥ 0.

        It leaves out borrowing, which only ever costs, and every limit that jobs share but GPUs.
        """
        problem = self.problem
        total = self.constant + (prices * self.capacity).sum() + self.best_profits(self.profits(prices)).sum()
        total += sum(one.profits(prices).max(initial=0) for one in self.stoppables)
        fewest_serving = np.maximum(0, self.fewest - self.parking)
        for service, fewest, most in zip(problem.services, fewest_serving, self.most, strict=True):
            price, demand = prices[self.pools.index(service.pool)], np.array(service.demand)
            penalty = problem.penalty * service.priority * problem.step_hours
            held = np.where(price < penalty, demand.clip(fewest, most), fewest)
            total -= (price * held + penalty * np.maximum(0, demand - held)).sum()
        return float(total)


def _worth_of_starting_nothing(problem: Problem) -> float:
    """Before shortfall and borrowing."""
    weights, gpus = fair_weights(problem.teams), sum(node.gpus for node in problem.nodes)
    return sum(
        job_value(problem, job, len(job.holding), 0) * weights.get(job.team, 1.0)
        if job.holding
        else -cost_of_leaving(problem, job, gpus)
        for job in problem.jobs
    )


@dataclass(frozen=True, slots=True, eq=False)
class Stoppable:
    """The ways to stop a running job.

    Stopping it at `steps[i]` loses `losses[i]`, and frees `frees[pool, step]` GPUs up to its `end`.
    """

    job: Job
    end: int
    steps: Ints
    losses: Floats
    frees: Ints

    def profits(self, prices: Floats) -> Floats:
        """What each stop gains if the GPUs that it frees are let at `prices[pool, step]`."""
        rent = (prices * self.frees).sum(axis=0)[::-1].cumsum()[::-1]
        return np.asarray(rent[self.steps] - self.losses)

    def only(self, kept: Ints) -> "Stoppable":
        return Stoppable(self.job, self.end, self.steps[kept], self.losses[kept], self.frees)


def _stoppables(problem: Problem, gpu_index: GpuIndex) -> list[Stoppable]:
    weights, found = fair_weights(problem.teams), []
    for job in gpu_index.running:
        if job.checkpointable:
            size, end = len(job.holding), min(gpu_index.ends[job.id], problem.horizon_steps)
            kept = np.array([job_value(problem, job, size, 0, stop=step) for step in range(end)])
            losses = (job_value(problem, job, size, 0) - kept) * weights.get(job.team, 1.0) + stop_cost(job)
            found.append(Stoppable(job, end, np.arange(end), losses, _frees(gpu_index, job, end)))
    return found


def _frees(gpu_index: GpuIndex, job: Job, end: int) -> Ints:
    frees = np.zeros((len(gpu_index.pools), gpu_index.problem.horizon_steps), np.int64)
    for node in gpu_index.node[[gpu_index.number[gpu] for gpu in job.holding if gpu in gpu_index.number]]:
        frees[gpu_index.pools.index(gpu_index.nodes[node].pool), :end] += gpu_index.open_until[
            :end, node
        ] > np.arange(end)
    return frees
