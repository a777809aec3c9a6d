"""The best plan of a tiny problem, found with nothing but the checker and the score."""

import itertools
import math

from gpuplan.model.checker import violations
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding, WaitingJob
from gpuplan.model.score import score

TINY = {"most_nodes": 2, "most_gpus": 2, "most_jobs": 3, "most_steps": 3}


def best_objective(problem):
    return max(score(problem, one).objective for one in _every_plan(problem) if not violations(problem, one))


def count_plans(problem):
    return math.prod(map(len, _choices(problem)))


def _choices(problem):
    """Every start or stop of each job, and every set of GPUs for each service in each step."""
    names = [gpu for node in problem.nodes for gpu in node.gpu_names()]
    subsets = [subset for size in range(len(names) + 1) for subset in itertools.combinations(names, size)]
    steps = range(problem.horizon_steps)
    for job in problem.jobs:
        if job.holding:
            yield [PlacedJob(job.id, 0, job.holding, stop) for stop in (None, *steps)]
        else:
            blocks = [gpus for gpus in subsets if len(gpus) in job.sizes()]
            yield [
                WaitingJob(job.id),
                *(PlacedJob(job.id, start, gpus) for start in steps for gpus in blocks),
            ]
    for service in problem.services:
        yield [ServiceHolding(service.name, held) for held in itertools.product(subsets, repeat=len(steps))]


def _every_plan(problem):
    for entries in itertools.product(*_choices(problem)):
        kinds = PlacedJob, WaitingJob, ServiceHolding
        yield Plan(
            "fast", 0, *(tuple(entry for entry in entries if isinstance(entry, kind)) for kind in kinds)
        )
