"""Checking a whole plan: first each workload by itself, and then what they share."""

from collections.abc import Iterator

from gpuplan.domain.cluster import nodes_by_gpu
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.rules import jobs, services, sharing
from gpuplan.domain.runs import runs_of


def violations(problem: Problem, plan: Plan) -> list[str]:
    if broken := list(_every_workload_appears_once(problem, plan)):
        return broken
    nodes = nodes_by_gpu(problem.nodes)
    if broken := [*jobs.violations(problem, plan, nodes), *services.violations(problem, plan, nodes)]:
        return broken
    runs = runs_of(problem, plan.jobs)
    return [
        *jobs.avoids_maintenance(problem, runs),
        *jobs.follows_dependencies(problem, runs),
        *sharing.one_workload_on_each_gpu(problem, plan, runs),
        *sharing.fits_cpus_and_memory(problem, runs),
        *sharing.keeps_teams_within_caps(problem, runs),
    ]


def _every_workload_appears_once(problem: Problem, plan: Plan) -> Iterator[str]:
    listed = [entry.id for entry in plan.jobs] + [entry.id for entry in plan.waiting]
    if sorted(listed) != sorted(job.id for job in problem.jobs):
        yield "each job must be either placed or waiting, once"
    running = {job.id for job in problem.jobs if job.holding}
    yield from (f"{entry.id}: a running job was dropped" for entry in plan.waiting if entry.id in running)
    if sorted(entry.name for entry in plan.services) != sorted(s.name for s in problem.services):
        yield "the plan's services are not the problem's"
    for entry in plan.services:
        if len(entry.gpus) != problem.horizon_steps:
            yield f"{entry.name}: needs one list of GPUs for each of {problem.horizon_steps} steps"
