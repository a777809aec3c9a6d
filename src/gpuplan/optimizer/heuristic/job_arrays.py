"""Waiting jobs as arrays: their pools, allowed starts and gains, and the limits that bind them together."""

import math
from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.cluster import fair_weights, node_of
from gpuplan.model.problem import Job, Problem, acceleration, shape_of
from gpuplan.model.score import borrowing_cost, late_cost, price_shares
from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.gpu_index import GpuIndex, firsts, has_block, ints
from gpuplan.optimizer.heuristic.kernels.arrays import (
    NEVER,
    NOBODY,
    JobArrays,
    LimitArrays,
    UsageArrays,
)

Option = tuple[Job, int]

# A job that is worth nothing still runs where it costs nothing.
LEAST_GAIN = 1e-12

_NONE, _NO_TABLE = ints(()), np.zeros((0, 0), np.int64)
_NO_LIMITS = LimitArrays(
    choice=_NONE,
    nodes=_NO_TABLE,
    need=np.zeros((0, 0)),
    room=np.zeros((0, 0, 0)),
    team=_NONE,
    quota=_NONE,
    most=_NONE,
    held=_NO_TABLE,
    borrowing=np.zeros(0),
    first_link=_NONE,
    after=_NONE,
)


def job_arrays(problem: Problem, gpu_index: GpuIndex) -> tuple[list[Job], JobArrays]:
    """Leaves out jobs that are running, cannot start within the horizon, or fit nowhere."""
    jobs, sizes = _startable(problem, gpu_index)
    options = [(job, size) for job, fitting in zip(jobs, sizes, strict=True) for size in fitting]
    pools = [problem.pool(name) for name in gpu_index.pools]
    speeds = np.array([pool.speed for pool in pools], float)
    faster = np.array([acceleration(job.gpus, size, job.speedup) for job, size in options])[:, None] * speeds
    hours = np.array([job.hours for job, _ in options], float)[:, None] / faster
    steps = np.maximum(np.ceil(hours / problem.step_hours - 1e-9), 1)
    gain = _gains(problem, gpu_index, options, hours)
    _charge_lateness(problem, options, steps, gain)
    per_node = [min(job.gpus_per_node or 0, size) for job, size in options]
    shapes: dict[object, int] = {}
    keys = ((size, job.gpus_per_node, job.nodes, job.cpus, job.memory_gb) for job, size in options)
    eligible = ints(
        job.may_use(pool.name) and pool.has_memory(job.gpu_memory_gb) for job in jobs for pool in pools
    )
    arrays = JobArrays(
        first_option=firsts(map(len, sizes)),
        first_slot=firsts(fitting[-1] for fitting in sizes),
        release=ints(_release(gpu_index, job) for job in jobs),
        eligible=eligible.reshape(len(jobs), len(speeds)),
        size=ints(size for _, size in options),
        per_node=ints(per_node),
        steps=np.minimum(steps, gpu_index.reach).astype(np.int64),
        shape=ints(shapes.setdefault(key, len(shapes)) for key in keys),
        gain=gain,
    )
    return jobs, arrays


def allowed_starts(gpu_index: GpuIndex, waiting: Sequence[Job], jobs: JobArrays) -> NDArray[np.bool_]:
    """[option, pool, start]: whether the job is released, and would find a block if no other job ran."""
    job_of = np.arange(len(waiting)).repeat(np.diff(jobs.first_option))
    starts = np.arange(gpu_index.problem.horizon_steps)
    allowed = np.zeros(jobs.gain.shape, np.bool_)
    known: dict[object, list[bool]] = {}
    for option, (number, size) in enumerate(zip(job_of.tolist(), jobs.size.tolist(), strict=True)):
        for pool, steps in enumerate(jobs.steps[option].tolist()):
            if not gpu_index.fits(waiting[number], size, pool):
                continue
            key = jobs.shape[option], pool, steps
            if gpu_index.problem.maintenance and key not in known:
                known[key] = _misses_windows(gpu_index, waiting[number], size, pool, steps)
            allowed[option, pool] = known.get(key, True)
    return allowed & (starts >= jobs.release[job_of, None, None])


def cost_of_leaving(problem: Problem, job: Job, cluster_gpus: int) -> float:
    """What a job that is left waiting pays for its deadline. Every gain counts it as saved."""
    end = problem.horizon_steps + problem.run_steps(job, job.sizes()[0])
    return late_cost(job, cluster_gpus) if job.deadline_step is not None and end > job.deadline_step else 0.0


def _misses_windows(gpu_index: GpuIndex, job: Job, size: int, pool: int, steps: int) -> list[bool]:
    usable = {node.name for node in gpu_index.eligibility.usable_nodes(job)}
    nodes = [n for n in range(*gpu_index.first_node[pool : pool + 2]) if gpu_index.nodes[n].name in usable]
    ends = np.minimum(np.arange(len(gpu_index.open_until)) + steps, gpu_index.reach)
    rows = [
        tuple(np.compress(row, nodes).tolist()) for row in gpu_index.open_until[:, nodes] >= ends[:, None]
    ]
    fits = {row: has_block([gpu_index.nodes[node] for node in row], job, size) for row in set(rows)}
    return [fits[row] for row in rows]


def _release(gpu_index: GpuIndex, job: Job) -> int:
    if not job.after:
        return max(0, job.release_step)
    if not gpu_index.stops.keys().isdisjoint(job.after):
        return gpu_index.problem.horizon_steps
    return max(job.release_step, *(gpu_index.ends.get(earlier, 0) for earlier in job.after))


def _startable(problem: Problem, gpu_index: GpuIndex) -> tuple[list[Job], list[list[int]]]:
    """The jobs that might start, and the sizes at which each fits."""
    pools = range(len(gpu_index.pools))
    sizes: dict[str, list[int]] = {}
    known: dict[object, list[int]] = {}
    for job in problem.jobs:
        if not job.holding and _release(gpu_index, job) < problem.horizon_steps:
            if (key := shape_of(job)) not in known:
                known[key] = [
                    size for size in job.sizes() if any(gpu_index.fits(job, size, p) for p in pools)
                ]
            if known[key]:
                sizes[job.id] = known[key]
    if any(job.after for job in problem.jobs):
        sizes = {job_id: sizes[job_id] for job_id in _reachable(problem, set(sizes))}
    jobs = [job for job in problem.jobs if job.id in sizes]
    return jobs, [sizes[job.id] for job in jobs]


def _reachable(problem: Problem, startable: set[str]) -> list[str]:
    """Those that wait for no job that cannot start, and are in no cycle."""
    waiting = {job.id: job for job in problem.jobs if not job.holding}
    sorter = TopologicalSorter({name: waiting.keys() & job.after for name, job in waiting.items()})
    with suppress(CycleError):  # It still hands out every job that the cycle does not block.
        sorter.prepare()
    reached: list[str] = []
    while ready := startable.intersection(sorter.get_ready()):
        reached += ready
        sorter.done(*ready)
    return reached


def _gains(problem: Problem, gpu_index: GpuIndex, options: Sequence[Option], hours: Floats) -> Floats:
    """`model.score.job_value` for every option, pool and start."""
    edges = np.arange(problem.horizon_steps + 1)
    starts, weights = edges[:-1], problem.decay**edges
    worked = np.concatenate(([0.0], weights[:-1].cumsum())) * problem.step_hours
    weighted_hours = np.interp(starts + hours[:, :, None] / problem.step_hours, edges, worked) - worked[:-1]
    work = np.array([job.priority * job.gpus * job.hours for job, _ in options], float)
    rate = work[:, None] / np.maximum(hours, 1e-300)
    if problem.teams or problem.pools:
        fair, shares = fair_weights(problem.teams), price_shares(problem)
        rate *= np.array([fair.get(job.team, 1.0) for job, _ in options])[:, None]
        rate *= [1 - shares.get(pool, 0.0) for pool in gpu_index.pools]
    return np.asarray(np.maximum(rate[:, :, None] * weighted_hours, LEAST_GAIN))


def _charge_lateness(problem: Problem, options: Sequence[Option], steps: Floats, gain: Floats) -> None:
    gpus = sum(node.gpus for node in problem.nodes)
    for option, (job, _) in enumerate(options):
        if job.deadline_step is not None:
            is_late = np.arange(problem.horizon_steps) + steps[option, :, None] > job.deadline_step
            gain[option] += cost_of_leaving(problem, job, gpus) - late_cost(job, gpus) * is_late


def limit_arrays(problem: Problem, gpu_index: GpuIndex, waiting: Sequence[Job]) -> LimitArrays:
    teams = [team for team in problem.teams if team.quota is not None]
    has_needs = any(job.cpus or job.memory_gb for job in waiting)
    if not (teams or has_needs or gpu_index.has_closures or any(job.nodes or job.after for job in waiting)):
        return _NO_LIMITS
    choices: dict[tuple[str, ...], int] = {}
    choice = ints(choices.setdefault(job.nodes, len(choices)) for job in waiting)
    nodes = ints(not names or node.name in names for names in map(set, choices) for node in gpu_index.nodes)
    team_number = {team.name: number for number, team in enumerate(teams)}
    job_number = {job.id: number for number, job in enumerate(waiting)}
    after = [[job_number[earlier] for earlier in job.after if earlier in job_number] for job in waiting]
    return LimitArrays(
        choice=choice,
        nodes=nodes.reshape(len(choices), len(gpu_index.nodes)),
        need=np.array([(job.cpus, job.memory_gb) for job in waiting], float).reshape(-1, 2),
        room=_room(gpu_index) if has_needs else _NO_LIMITS.room,
        team=ints(team_number.get(job.team, NOBODY) for job in waiting),
        quota=ints(min(team.quota or 0, NEVER) for team in teams),
        most=ints(int(min(team.most_gpus, NEVER)) for team in teams),
        held=_held(gpu_index, team_number),
        borrowing=borrowing_cost(problem) * problem.decay ** np.arange(problem.horizon_steps),
        first_link=firsts(map(len, after)),
        after=ints(earlier for links in after for earlier in links),
    )


def empty_usage(limits: LimitArrays) -> UsageArrays:
    return UsageArrays(limits.room.copy(), limits.held.copy(), limits.team.copy())


def _room(gpu_index: GpuIndex) -> Floats:
    sizes = [[math.inf if has is None else has for has in (n.cpus, n.memory_gb)] for n in gpu_index.nodes]
    room = np.tile(np.array(sizes, float), (gpu_index.problem.horizon_steps, 1, 1))
    number = {node.name: number for number, node in enumerate(gpu_index.nodes)}
    for job in gpu_index.running:
        for name in number.keys() & map(node_of, job.holding):
            room[: gpu_index.ends[job.id], number[name]] -= job.cpus, job.memory_gb
    return room


def _held(gpu_index: GpuIndex, team_number: dict[str, int]) -> Ints:
    held = np.zeros((len(team_number), gpu_index.problem.horizon_steps), np.int64)
    for job in gpu_index.running:
        if job.team in team_number:
            held[team_number[job.team], : gpu_index.ends[job.id]] += len(job.holding)
    return held
