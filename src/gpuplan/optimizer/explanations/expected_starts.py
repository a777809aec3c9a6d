"""A job's expected start is its planned start or, past the plan's horizon, its place in a list schedule.

That schedule continues the plan in the planner's order, on counts of GPUs:

- Each job takes its smallest size that fits, in the pool where it ends soonest, and may fill a gap.
- Earliest starts, dependencies, quotas, usage limits and maintenance hold. A stopped job is taken to resume
  at the horizon, and a node that is down to stay down.
- No job starts before the plan's own jobs leave it a block of its shape. Among the jobs that follow, only
  GPUs are counted, so the estimate is early when their shapes pack badly.
- Services repeat the plan's last day. A job that no valley of their demand could hold gets its GPUs anyway.
- After 14 days or 4,096 steps, gaps and maintenance are ignored, and services hold their mean.

A job that can never fit, or that depends on such a job or on a cycle, has no expected start.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache

import numpy as np

from gpuplan.model.cluster import Node, by_pool, node_of
from gpuplan.model.eligibility import Occupancy
from gpuplan.model.headroom import Headroom
from gpuplan.model.placement import cheapest_block
from gpuplan.model.plan import Plan
from gpuplan.model.problem import Job, Problem, dependencies_first, shape_of
from gpuplan.model.runs import PlannedRun
from gpuplan.model.units import Ints
from gpuplan.optimizer.explanations.list_schedule import (
    NO_START,
    UNLIMITED,
    Backlog,
    LimitQueues,
    Supply,
    list_schedule,
)

DAYS_IN_DETAIL = 14
MOST_STEPS_IN_DETAIL = 4096
FARTHEST_STEP = 2**40  # Keeps sums of steps inside 64 bits.


def starts_past_horizon(
    problem: Problem, plan: Plan, runs: Mapping[str, PlannedRun], left: Sequence[Job], headroom: Headroom
) -> dict[str, int]:
    """For those of the jobs left waiting that can ever start."""
    pools, jobs = list(by_pool(problem.nodes)), dependencies_first(left)
    if not (pools and jobs):
        return {}
    limited = (team.name for team in problem.teams if team.quota is not None)
    teams = {name: resource for resource, name in enumerate(limited, len(pools))}
    running_on = [run for run in runs.values() if run.end > problem.horizon_steps]
    supply = _supply_after(problem, plan, running_on, pools, teams)
    floors = service_floors(problem, plan)
    most = {pool: gpus - floors[pool] for pool, gpus in zip(pools, supply.gpus.tolist(), strict=False)}
    backlog = _backlog(problem, jobs, runs, Openings(problem, running_on, most), teams)
    queues = LimitQueues(headroom, {run.job.id: run.end - problem.horizon_steps for run in running_on})
    steps = zip(jobs, list_schedule(supply, backlog, queues), strict=True)
    return {job.id: problem.horizon_steps + step for job, step in steps if step != NO_START}


class Openings:
    """When the jobs that outlast a plan leave room for each shape of job.

    Counts cannot see that free GPUs lie apart, so no job starts before the plan leaves it a block.
    """

    def __init__(self, problem: Problem, running_on: Collection[PlannedRun], most: Mapping[str, int]) -> None:
        self._rules, self.most = problem.eligibility(), most
        self._runs = defaultdict(list)
        ends = {}
        for run in sorted(running_on, key=lambda run: run.end):
            ends.update(dict.fromkeys(run.gpus, min(run.end, FARTHEST_STEP)))
            for node in run.nodes() if run.job.minds_neighbours else ():
                self._runs[node].append(run)
        self._ends = {node.name: [ends.get(gpu, 0) for gpu in node.gpu_names()] for node in problem.nodes}
        self._has_gpus_from = cache(self._find_gpus)

    def of(self, job: Job) -> list[tuple[int, int]]:
        """For each pool: the smallest size that fits, or 0, and the step from which it does."""

        def free_from(node: Node, gpus: int) -> float:
            step = self._has_gpus_from(node.name, gpus, not job.gpus_per_node)
            return max(step, self._has_room_from(node, job)) if job.minds_neighbours else step

        nodes = by_pool(self._rules.usable_nodes(job))
        openings = []
        for pool, most in self.most.items():
            sizes = (size for size in job.sizes() if size <= most and pool in nodes)
            blocks = (
                (size, cheapest_block(nodes[pool], size, job.gpus_per_node, free_from)) for size in sizes
            )
            openings.append(next(((size, int(block.cost)) for size, block in blocks if block), (0, 0)))
        return openings

    def _find_gpus(self, node: str, gpus: int, side_by_side: bool) -> int:
        ends = self._ends[node]
        if side_by_side and gpus > 1:
            return min(max(ends[first : first + gpus]) for first in range(len(ends) - gpus + 1))
        return sorted(ends)[gpus - 1]

    def _has_room_from(self, node: Node, job: Job) -> int:
        staying = Occupancy()
        for run in reversed(self._runs[node.name]):
            staying.add(run.job, [node.name], len(run.gpus))
            if staying.shortage(job, node):
                return min(run.end, FARTHEST_STEP)
        return 0


def _backlog(
    problem: Problem,
    jobs: list[Job],
    runs: Mapping[str, PlannedRun],
    openings: Openings,
    teams: Mapping[str, int],
) -> Backlog:
    shapes = list(map(shape_of, jobs))
    examples = dict(zip(shapes, jobs, strict=True))
    row = {shape: index for index, shape in enumerate(examples)}
    table = np.array([openings.of(job) for job in examples.values()], np.int64)[[row[s] for s in shapes]]
    size, opening = table[:, :, 0], table[:, :, 1]

    gpus, hours, speedup = np.array([(job.gpus, job.hours, job.speedup) for job in jobs], float).T[:, :, None]
    speed = [problem.pool(pool).speed for pool in openings.most] * speedup ** np.log2(size.clip(1) / gpus)
    steps = np.ceil(hours / speed / problem.step_hours - 1e-9).clip(1, FARTHEST_STEP).astype(np.int64)
    released = [_released(problem, job, runs) if job.after else job.release_step for job in jobs]
    ready = np.maximum(opening, np.array(released, float).clip(0, FARTHEST_STEP).astype(np.int64)[:, None])

    number = {job.id: index for index, job in enumerate(jobs)}
    after = [[number[other] for other in job.after if other in number] for job in jobs]
    return Backlog(
        [job.id for job in jobs],
        size,
        steps,
        ready - problem.horizon_steps,
        [teams.get(job.team, UNLIMITED) for job in jobs],
        after,
    )


def _released(problem: Problem, job: Job, runs: Mapping[str, PlannedRun]) -> int:
    """A stopped job is taken to resume when the plan ends."""
    step = job.release_step
    for run in (runs[other] for other in job.after if other in runs):
        if run.is_stopped:
            redone = round(run.job.lost_hours / problem.step_hours)
            rest = problem.run_steps(run.job, len(run.gpus)) - run.end + redone
            step = max(step, problem.horizon_steps + rest)
        step = max(step, run.end)
    return step


def _supply_after(
    problem: Problem, plan: Plan, running_on: Collection[PlannedRun], pools: list[str], teams: dict[str, int]
) -> Supply:
    """`running_on` outlast the horizon. `teams` gives the resource of each team that has a quota."""
    horizon, day = problem.horizon_steps, max(1, round(24 / problem.step_hours))
    last = min(DAYS_IN_DETAIL * day, MOST_STEPS_IN_DETAIL)
    up = {node.name: node for node in problem.nodes if node.state == "up"}
    pool_of = {name: pools.index(node.pool) for name, node in up.items()}
    gpus = [sum(node.gpus for node in up.values() if node.pool == pool) for pool in pools]
    everything = sum(node.gpus for node in problem.nodes)
    gpus += [int(min(team.most_gpus, everything)) for team in problem.teams if team.name in teams]

    ends: list[list[int]] = [[] for _ in gpus]  # One for each GPU that is held.
    for run in running_on:
        end = min(run.end, FARTHEST_STEP) - horizon
        for node in map(node_of, run.gpus):
            if node in up:
                ends[pool_of[node]].append(end)
        if run.job.team in teams:
            ends[teams[run.job.team]] += [end] * len(run.gpus)

    wanted = _services_wants(problem, plan, pools, day, last)
    slots = np.array(gpus, np.int64)
    slots[: len(pools)] -= wanted.mean(axis=1).astype(np.int64)
    slots = np.maximum(slots, 1)
    room, free_from = np.empty((len(gpus), last), np.int64), np.full((len(gpus), slots.max()), last)
    for resource, count in enumerate(slots.tolist()):
        rising = np.sort(np.array(ends[resource], np.int64))
        room[resource] = gpus[resource] - len(rising) + np.searchsorted(rising, np.arange(last), "right")
        latest = rising[rising > last][-count:]
        free_from[resource, count - len(latest) : count] = latest
    for name, closed in _closed_steps(problem, last).items():
        if name in up:
            room[pool_of[name], closed] -= up[name].gpus
    return Supply(np.array(gpus, np.int64), room, wanted, slots, free_from)


def service_floors(problem: Problem, plan: Plan) -> Counter[str]:
    """By pool: the GPUs on nodes that are up that services never give back."""
    down = {node.name for node in problem.nodes if node.state != "up"}
    floors = Counter[str]()
    for service, held in zip(problem.services, plan.services, strict=True):
        elsewhere = sum(node_of(gpu) in down for gpu in held.gpus[-1]) if down else 0
        floors[service.pool] += max(0, min(service.min_gpus, len(held.gpus[-1])) - elsewhere)
    return floors


def _services_wants(problem: Problem, plan: Plan, pools: list[str], day: int, last: int) -> Ints:
    """Each step repeats the same time of the plan's last day, or else the plan's last step."""
    horizon = problem.horizon_steps
    first = max(0, horizon - day)
    same_time = np.minimum(first + (horizon - first + np.arange(last)) % day, horizon - 1)
    wanted = np.zeros((len(pools), last), np.int64)
    for service, held in zip(problem.services, plan.services, strict=True):
        if service.pool in pools:
            level = np.ceil(np.array(service.demand) / service.replica_gpus) * service.replica_gpus
            if plan.mode == "fifo":  # The baseline reserves the peak all day.
                level[:] = len(held.gpus[-1])
            level = level.clip(service.min_gpus, service.max_gpus)
            wanted[pools.index(service.pool)] += level.astype(np.int64)[same_time]
    return wanted


def _closed_steps(problem: Problem, last: int) -> dict[str, Ints]:
    closed: dict[str, Ints] = {}
    for window in problem.maintenance:
        ends = (min(max(0, step - problem.horizon_steps), last) for step in (window.start, window.end))
        steps = np.arange(*ends)
        for node in window.nodes:
            closed[node] = np.union1d(closed[node], steps) if node in closed else steps
    return closed
