"""Expected starts: the plan's own, then those of a list schedule that continues it."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

import numpy as np

from gpuplan.domain.cluster import Node, by_pool
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Job, Problem
from gpuplan.planning.waiting.fit import asks, cheapest_block, eligible, lacks, shape_of
from gpuplan.planning.waiting.list_schedule import NEVER, UNLIMITED, Backlog, list_schedule
from gpuplan.planning.waiting.stays import Stay, service_floors
from gpuplan.planning.waiting.supply import FARTHEST_STEP, supply_after


def starts_past_horizon(
    problem: Problem, plan: Plan, stays: Mapping[str, Stay], left: Sequence[Job]
) -> dict[str, int]:
    """For those of the jobs left waiting that can ever start."""
    pools, jobs = list(by_pool(problem.nodes)), _dependencies_first(left)
    if not (pools and jobs):
        return {}
    limited = (team.name for team in problem.teams if team.quota is not None)
    teams = {name: resource for resource, name in enumerate(limited, len(pools))}
    running_on = [stay for stay in stays.values() if stay.end > problem.horizon_steps]
    supply = supply_after(problem, plan, running_on, pools, teams)
    floors = service_floors(problem, plan)
    most = {pool: gpus - floors[pool] for pool, gpus in zip(pools, supply.gpus.tolist(), strict=False)}
    backlog = _backlog(problem, jobs, stays, _Openings(problem, running_on, most), teams)
    start, end = np.full((2, len(jobs)), NEVER, np.int64)
    list_schedule(supply, backlog, start, end)
    steps = zip(jobs, start.tolist(), strict=True)
    return {job.id: problem.horizon_steps + step for job, step in steps if step != NEVER}


class _Openings:
    """Counts cannot see that free GPUs lie apart, so no job starts before the plan leaves it a block."""

    def __init__(self, problem: Problem, running_on: Collection[Stay], most: Mapping[str, int]) -> None:
        self._problem, self.most = problem, most
        self._stays = defaultdict(list)
        self._ends: dict[str, list[int]] = {node.name: [0] * node.gpus for node in problem.nodes}
        for stay in sorted(running_on, key=lambda stay: stay.end):
            for node, count in stay.nodes.items():
                if node in self._ends:
                    self._stays[node].append(stay)
                    self._ends[node] += [min(stay.end, FARTHEST_STEP)] * count
                    del self._ends[node][:count]

    def of(self, job: Job) -> list[tuple[int, int]]:
        """For each pool: the smallest size that fits, or 0, and the step from which it does."""

        def free_from(node: Node, gpus: int) -> float:
            step = self._ends[node.name][gpus - 1]
            return max(step, self._has_room_from(node, job)) if asks(job) else step

        nodes = by_pool(node for node in eligible(self._problem, job) if node.state == "up")
        openings = []
        for pool, most in self.most.items():
            sizes = (size for size in job.sizes() if size <= most and pool in nodes)
            blocks = ((size, cheapest_block(nodes[pool], job, size, free_from)) for size in sizes)
            openings.append(next(((size, int(block.cost)) for size, block in blocks if block), (0, 0)))
        return openings

    def _has_room_from(self, node: Node, job: Job) -> int:
        cpus, memory_gb = job.cpus, job.memory_gb
        for stay in reversed(self._stays[node.name]):
            cpus, memory_gb = cpus + stay.job.cpus, memory_gb + stay.job.memory_gb
            if lacks(node, job.cpus and cpus, job.memory_gb and memory_gb):
                return min(stay.end, FARTHEST_STEP)
        return 0


def _backlog(
    problem: Problem,
    jobs: list[Job],
    stays: Mapping[str, Stay],
    openings: _Openings,
    teams: Mapping[str, int],
) -> Backlog:
    shapes = list(map(shape_of, jobs))
    examples = dict(zip(shapes, jobs, strict=True))
    row = {shape: index for index, shape in enumerate(examples)}
    table = np.array([openings.of(job) for job in examples.values()], np.int64)[[row[s] for s in shapes]]
    size, opening = table[:, :, 0].copy(), table[:, :, 1]

    gpus, hours, speedup = np.array([(job.gpus, job.hours, job.speedup) for job in jobs], float).T[:, :, None]
    speed = [problem.pool(pool).speed for pool in openings.most] * speedup ** np.log2(size.clip(1) / gpus)
    steps = np.ceil(hours / speed / problem.step_hours - 1e-9).clip(1, FARTHEST_STEP).astype(np.int64)
    released = [_released(problem, job, stays) if job.after else job.release_step for job in jobs]
    ready = np.maximum(opening, np.array(released, float).clip(0, FARTHEST_STEP).astype(np.int64)[:, None])

    number = {job.id: index for index, job in enumerate(jobs)}
    after = [[number[other] for other in job.after if other in number] if job.after else [] for job in jobs]
    return Backlog(
        size,
        steps,
        np.ascontiguousarray(ready - problem.horizon_steps),
        np.array([teams.get(job.team, UNLIMITED) for job in jobs], np.int64),
        np.fromiter(accumulate(map(len, after), initial=0), np.int64),
        np.array([other for others in after for other in others], np.int64),
    )


def _released(problem: Problem, job: Job, stays: Mapping[str, Stay]) -> int:
    """A stopped job is taken to resume when the plan ends."""
    step = job.release_step
    for stay in (stays[other] for other in job.after if other in stays):
        if stay.is_stopped:
            redone = round(stay.job.lost_hours / problem.step_hours)
            rest = problem.run_steps(stay.job, len(stay.gpus)) - stay.end + redone
            step = max(step, problem.horizon_steps + rest)
        step = max(step, stay.end)
    return step


def _dependencies_first(jobs: Sequence[Job]) -> list[Job]:
    """Otherwise in the given order. Jobs in or behind a cycle are left out."""
    if not any(job.after for job in jobs):
        return list(jobs)
    ids = {job.id for job in jobs}
    missing = [ids.intersection(job.after) for job in jobs]
    followers = defaultdict(list)
    for index, others in enumerate(missing):
        for other in others:
            followers[other].append(index)
    ready, ordered = [index for index, others in enumerate(missing) if not others], []
    while ready:
        ordered.append(job := jobs[heapq.heappop(ready)])
        for index in followers[job.id]:
            missing[index].remove(job.id)
            if not missing[index]:
                heapq.heappush(ready, index)
    return ordered
