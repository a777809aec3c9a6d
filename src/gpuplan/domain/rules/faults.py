"""Warnings: how the state already breaks the rules, and which deadlines a plan misses."""

from collections.abc import Iterator, Mapping

from gpuplan.domain.cluster import Node, nodes_by_gpu
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.rules.jobs import maintenance_clashes
from gpuplan.domain.rules.services import partial_replicas, usable_holdings
from gpuplan.domain.rules.sharing import overloads
from gpuplan.domain.runs import late_jobs, running_now, runs_of, team_loads


def inherited_faults(problem: Problem) -> list[str]:
    """How the state already breaks the rules, and what a plan does about it."""
    nodes = nodes_by_gpu(problem.nodes)
    return [*_misplaced_jobs(problem, nodes), *_broken_limits(problem), *_misplaced_services(problem, nodes)]


def missed_deadlines(problem: Problem, plan: Plan) -> list[str]:
    if all(job.deadline_step is None for job in problem.jobs):
        return []
    return [
        f"Job {job.id} is to miss its deadline at step {job.deadline_step}: "
        + ("it does not finish in this plan." if end is None else f"it ends at step {end}.")
        for job, end in late_jobs(problem, runs_of(problem, plan.jobs))
    ]


def _misplaced_jobs(problem: Problem, nodes: Mapping[str, Node]) -> Iterator[str]:
    holder: dict[str, str] = {}
    for job in problem.jobs:
        failed: dict[str, None] = {}
        for gpu in job.holding:
            if gpu not in nodes:
                yield f"Job {job.id} runs on {gpu}, which is not in the cluster."
            elif holder.setdefault(gpu, job.id) != job.id:
                yield f"Jobs {holder[gpu]} and {job.id} both run on {gpu}. Neither is moved."
            elif nodes[gpu].state == "failed":
                failed[nodes[gpu].name] = None
        if failed:
            yield f"Job {job.id} runs on {', '.join(failed)}, which has failed. It stays listed there."


def _broken_limits(problem: Problem) -> Iterator[str]:
    has_needs = any(job.cpus or job.memory_gb for job in problem.jobs if job.holding)
    if not (problem.maintenance or problem.teams or has_needs):
        return
    runs = running_now(problem)
    for run, window in maintenance_clashes(problem, runs):
        yield (
            f"Job {run.job.id} is to be still running when maintenance {window.name} starts, "
            f"at step {max(0, window.start_step)}."
        )
    for node, limit, _, _ in overloads(problem, runs):
        yield f"The jobs on {node} need more than its {limit}. No job that needs more joins them."
    loads = team_loads(problem, runs)
    for team in problem.teams:
        if (held := loads.get(team.name, [0])[0]) > team.most_gpus:
            yield (
                f"Team {team.name} holds {held} GPUs, over its cap of {team.most_gpus}. "
                "It starts no job until it has room."
            )


def _misplaced_services(problem: Problem, nodes: Mapping[str, Node]) -> Iterator[str]:
    holdings = usable_holdings(problem, nodes)
    for service in problem.services:
        name, usable = f"Service {service.name}", holdings[service.name]
        lost = sorted(set(service.holding) - set(usable))
        if failed := [gpu for gpu in lost if gpu in nodes and nodes[gpu].state == "failed"]:
            yield f"{name} has lost {', '.join(failed)}: the node has failed."
        if foreign := [gpu for gpu in lost if gpu not in failed]:
            yield f"{name} cannot keep {', '.join(foreign)}: held by another, or not in its pool."
        if not service.min_gpus <= len(usable) <= service.max_gpus:
            yield (
                f"{name} holds {len(usable)} GPUs, outside its band of {service.min_gpus} to "
                f"{service.max_gpus}. It returns as its swap cap and the free GPUs allow."
            )
        if partial := partial_replicas(service, usable):
            yield f"{name} holds part of a replica on {', '.join(partial)}, and keeps it."
