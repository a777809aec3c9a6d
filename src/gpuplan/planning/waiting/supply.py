"""What a plan leaves for the steps after it. Services repeat their day."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from gpuplan.domain.cluster import node_of
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem
from gpuplan.domain.runs import Run
from gpuplan.domain.units import Ints
from gpuplan.planning.waiting.list_schedule import Supply

DAYS_IN_DETAIL = 14
MOST_STEPS_IN_DETAIL = 4096
FARTHEST_STEP = 2**40  # Keeps sums of steps inside 64 bits.


def supply_after(
    problem: Problem, plan: Plan, running_on: Collection[Run], pools: list[str], teams: dict[str, int]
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
        ends = (
            min(max(0, step - problem.horizon_steps), last) for step in (window.start_step, window.end_step)
        )
        steps = np.arange(*ends)
        for node in window.nodes:
            closed[node] = np.union1d(closed[node], steps) if node in closed else steps
    return closed
