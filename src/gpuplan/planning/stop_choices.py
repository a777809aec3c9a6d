"""The ways to stop a running job, for the count model: what each loses, and which GPUs it frees."""

from dataclasses import dataclass

import numpy as np

from gpuplan.domain.charges import stop_cost
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.score import job_value
from gpuplan.domain.teams import fair_weights
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.layout import Layout


@dataclass(frozen=True, slots=True, eq=False)
class Stoppable:
    """Stopping it at `steps[i]` loses `losses[i]`, and frees `frees[pool, step]` GPUs up to its `end`."""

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


def stoppables(problem: Problem, layout: Layout) -> list[Stoppable]:
    weights, found = fair_weights(problem.teams), []
    for job in layout.running:
        if job.checkpointable:
            size, end = len(job.holding), min(layout.ends[job.id], problem.horizon_steps)
            kept = np.array([job_value(problem, job, size, 0, stop=step) for step in range(end)])
            losses = (job_value(problem, job, size, 0) - kept) * weights.get(job.team, 1.0) + stop_cost(job)
            found.append(Stoppable(job, end, np.arange(end), losses, _frees(layout, job, end)))
    return found


def _frees(layout: Layout, job: Job, end: int) -> Ints:
    frees = np.zeros((len(layout.pools), layout.problem.horizon_steps), np.int64)
    for node in layout.node[[layout.number[gpu] for gpu in job.holding if gpu in layout.number]]:
        frees[layout.pools.index(layout.nodes[node].pool), :end] += layout.open_until[:end, node] > np.arange(
            end
        )
    return frees
