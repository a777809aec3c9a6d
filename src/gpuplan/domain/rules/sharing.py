"""What workloads share: GPUs, each node's CPUs and memory, and each team's cap."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.runs import Run, team_loads

RESOURCES = {"cpus": "CPUs", "memory_gb": "GB of memory"}
ROUNDING = 1e-9


def one_workload_on_each_gpu(problem: Problem, plan: Plan, runs: Sequence[Run]) -> Iterator[str]:
    taken: dict[str, int] = {}  # One bit for each step.
    for name, gpus, start, end, inherited in _stretches(plan, runs):
        steps = (1 << min(end, problem.horizon_steps)) - (1 << start)
        for gpu in gpus:
            others = taken.get(gpu, 0)
            if others & steps and not inherited:
                step = (others & steps).bit_length() - 1
                yield f"{name}: shares {gpu} with another workload at step {step}"
            taken[gpu] = others | steps


def fits_cpus_and_memory(problem: Problem, runs: Sequence[Run]) -> Iterator[str]:
    for node, limit, step, there in overloads(problem, runs):
        if new := [run.job.id for run in there if not run.job.holding]:
            yield f"{new[-1]}: takes {node} over its {limit} at step {step}"


def overloads(problem: Problem, runs: Sequence[Run]) -> Iterator[tuple[str, str, int, list[Run]]]:
    """The node, limit, step and jobs of each excess. Use only rises when a job starts."""
    needy = [run for run in runs if run.job.cpus or run.job.memory_gb]
    by_node = defaultdict(list)
    for run in needy:
        for name in run.nodes():
            by_node[name].append(run)
    for node in problem.nodes if needy else ():
        for resource, unit in RESOURCES.items():
            if (limit := getattr(node, resource)) is None:
                continue
            users = [run for run in by_node[node.name] if getattr(run.job, resource)]
            for step in sorted({run.start for run in users}):
                there = [run for run in users if run.start <= step < run.end]
                if sum(getattr(run.job, resource) for run in there) > limit + ROUNDING:
                    yield node.name, f"{limit:g} {unit}", step, there


def keeps_teams_within_caps(problem: Problem, runs: Sequence[Run]) -> Iterator[str]:
    loads = team_loads(problem, runs)
    for team in problem.teams:
        load = loads.get(team.name, [0])
        for run in runs if max(load) > team.most_gpus else ():
            is_new_here = run.job.team == team.name and not run.job.holding
            if is_new_here and max(load[run.start : run.end]) > team.most_gpus:
                yield f"{run.job.id}: takes team {team.name} over its {team.most_gpus} GPUs"


def _stretches(plan: Plan, runs: Sequence[Run]) -> Iterator[tuple[str, Iterable[str], int, int, bool]]:
    """Who holds which GPUs from when to when, and whether that is inherited. Running jobs come first."""
    for run in sorted(runs, key=lambda run: not run.job.holding):
        yield run.job.id, run.gpus, run.start, run.end, bool(run.job.holding)
    for service in plan.services:
        since: dict[str, int] = {}
        for step, gpus in enumerate((*service.gpus, ())):
            if step == 0 or gpus != service.gpus[step - 1]:
                for gpu in since.keys() ^ gpus:
                    if gpu in since:
                        yield service.name, (gpu,), since.pop(gpu), step, False
                    else:
                        since[gpu] = step
