"""The limits on waiting jobs as arrays: their nodes, CPUs and memory, teams and dependencies."""

import math
from collections.abc import Sequence

import numpy as np

from gpuplan.domain.charges import borrowing_cost
from gpuplan.domain.cluster import node_of
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.units import Floats, Ints
from gpuplan.planning.kernels.arrays import NEVER, NOBODY, Limits, Usage
from gpuplan.planning.layout import Layout, firsts, ints

_NONE, _NO_TABLE = ints(()), np.zeros((0, 0), np.int64)
_NO_LIMITS = Limits(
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


def limit_arrays(problem: Problem, layout: Layout, waiting: Sequence[Job]) -> Limits:
    teams = [team for team in problem.teams if team.quota is not None]
    has_needs = any(job.cpus or job.memory_gb for job in waiting)
    if not (teams or has_needs or layout.has_closures or any(job.nodes or job.after for job in waiting)):
        return _NO_LIMITS
    choices: dict[tuple[str, ...], int] = {}
    choice = ints(choices.setdefault(job.nodes, len(choices)) for job in waiting)
    nodes = ints(not names or node.name in names for names in map(set, choices) for node in layout.nodes)
    team_number = {team.name: number for number, team in enumerate(teams)}
    job_number = {job.id: number for number, job in enumerate(waiting)}
    after = [[job_number[earlier] for earlier in job.after if earlier in job_number] for job in waiting]
    return Limits(
        choice=choice,
        nodes=nodes.reshape(len(choices), len(layout.nodes)),
        need=np.array([(job.cpus, job.memory_gb) for job in waiting], float).reshape(-1, 2),
        room=_room(layout) if has_needs else _NO_LIMITS.room,
        team=ints(team_number.get(job.team, NOBODY) for job in waiting),
        quota=ints(min(team.quota or 0, NEVER) for team in teams),
        most=ints(int(min(team.most_gpus, NEVER)) for team in teams),
        held=_held(layout, team_number),
        borrowing=borrowing_cost(problem) * problem.decay ** np.arange(problem.horizon_steps),
        first_link=firsts(map(len, after)),
        after=ints(earlier for links in after for earlier in links),
    )


def empty_usage(limits: Limits) -> Usage:
    return Usage(limits.room.copy(), limits.held.copy(), limits.team.copy())


def _room(layout: Layout) -> Floats:
    sizes = [[math.inf if has is None else has for has in (n.cpus, n.memory_gb)] for n in layout.nodes]
    room = np.tile(np.array(sizes, float), (layout.problem.horizon_steps, 1, 1))
    number = {node.name: number for number, node in enumerate(layout.nodes)}
    for job in layout.running:
        for name in number.keys() & map(node_of, job.holding):
            room[: layout.ends[job.id], number[name]] -= job.cpus, job.memory_gb
    return room


def _held(layout: Layout, team_number: dict[str, int]) -> Ints:
    held = np.zeros((len(team_number), layout.problem.horizon_steps), np.int64)
    for job in layout.running:
        if job.team in team_number:
            held[team_number[job.team], : layout.ends[job.id]] += len(job.holding)
    return held
