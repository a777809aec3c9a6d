"""Where and when a job may run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpuplan.domain.cluster import Node, node_of
from gpuplan.domain.plan import PlacedJob, Plan
from gpuplan.domain.problem import Job, Problem, Window
from gpuplan.domain.runs import Run


def violations(problem: Problem, plan: Plan, nodes: Mapping[str, Node]) -> list[str]:
    jobs, broken = {job.id: job for job in problem.jobs}, list[str]()
    for entry in plan.jobs:
        job = jobs[entry.id]
        broken += _stays_put(job, entry) if job.holding else _starts_legally(problem, job, entry, nodes)
        if entry.stop is not None:
            broken += _stops_legally(problem, job, entry.stop)
    return broken


def avoids_maintenance(problem: Problem, runs: Sequence[Run]) -> Iterator[str]:
    for run, window in maintenance_clashes(problem, runs):
        if not run.job.holding:
            yield f"{run.job.id}: runs into maintenance {window.name}"


def maintenance_clashes(problem: Problem, runs: Sequence[Run]) -> Iterator[tuple[Run, Window]]:
    for window in problem.maintenance:
        closed = set(window.nodes)
        for run in runs:
            if window.overlaps(run.start, run.end) and not closed.isdisjoint(run.nodes()):
                yield run, window


def follows_dependencies(problem: Problem, runs: Sequence[Run]) -> Iterator[str]:
    followers = [run for run in runs if run.job.after and not run.job.holding]
    if not followers:
        return
    known = {job.id for job in problem.jobs}
    ends = {run.job.id: run.end for run in runs if not run.is_stopped}
    for run in followers:
        for earlier in run.job.after:
            if earlier in known and (earlier not in ends or ends[earlier] > run.start):
                yield f"{run.job.id}: starts before {earlier} has ended"


def _stays_put(job: Job, entry: PlacedJob) -> Iterator[str]:
    if entry.start != 0 or (entry.gpus != job.holding and sorted(entry.gpus) != sorted(job.holding)):
        yield f"{job.id}: a running job was moved"


def _stops_legally(problem: Problem, job: Job, stop: int) -> Iterator[str]:
    if not (job.holding and job.checkpointable):
        yield f"{job.id}: only a running, checkpointable job may be stopped"
    elif not 0 <= stop < min(problem.run_steps(job, len(job.holding)), problem.horizon_steps):
        yield f"{job.id}: may not stop at step {stop}"


def _starts_legally(problem: Problem, job: Job, entry: PlacedJob, nodes: Mapping[str, Node]) -> Iterator[str]:
    if not max(0, job.release_step) <= entry.start < problem.horizon_steps:
        yield f"{job.id}: may not start at step {entry.start}"
    if len(entry.gpus) not in job.sizes():
        yield f"{job.id}: {len(entry.gpus)} GPUs is not one of its sizes, {job.sizes()}"
    elif len(nodes.keys() & entry.gpus) != len(entry.gpus):
        yield f"{job.id}: names a GPU twice, or one that is not in the cluster"
    else:
        used = list({(node := nodes[gpu]).name: node for gpu in entry.gpus}.values())
        yield from _uses_eligible_nodes(problem, job, used)
        if not _has_shape(job, entry.gpus, used):
            yield f"{job.id}: {', '.join(entry.gpus)} is not a block of its shape"


def _uses_eligible_nodes(problem: Problem, job: Job, used: Sequence[Node]) -> Iterator[str]:
    pool, island = used[0].pool, used[0].island
    if not job.may_use(pool) or (len(used) > 1 and any(node.pool != pool for node in used)):
        yield f"{job.id}: is not inside one of its pools"
    elif job.gpu_memory_gb and not problem.suits(job, pool):
        yield f"{job.id}: needs more GPU memory than pool {pool} has"
    for node in used:
        if node.island != island:
            yield f"{job.id}: is not inside one island"
        if job.nodes and node.name not in job.nodes:
            yield f"{job.id}: {node.name} is not one of its nodes"
        if node.state != "up":
            yield f"{job.id}: starts on {node.name}, which is {node.state}"


def _has_shape(job: Job, gpus: tuple[str, ...], used: Sequence[Node]) -> bool:
    if len(gpus) == 1:
        return True
    if job.gpus_per_node:
        return set(Counter(map(node_of, gpus)).values()) == {min(job.gpus_per_node, len(gpus))}
    if len(used) > 1:
        return len(gpus) == sum(node.gpus for node in used)
    indexes = [int(gpu.rpartition("/")[2]) for gpu in gpus]
    return max(indexes) - min(indexes) + 1 == len(gpus)
