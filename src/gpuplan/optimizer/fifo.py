"""The baseline: reserve each service's peak all day, then give each job in turn its soonest finish.

What the optional rules forbid FIFO, given the jobs that it has placed so far.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from heapq import heappop, heappush
from operator import or_

from gpuplan.model.cluster import Node
from gpuplan.model.plan import PlacedJob, Plan, PlannedRun, ServiceHolding, running_now
from gpuplan.model.problem import Job, Problem, Service
from gpuplan.optimizer.explanations.reasons import explained
from gpuplan.optimizer.gpu_index import GpuIndex, admits


def solve_fifo(problem: Problem) -> Plan:
    board = _Board(problem)
    jobs = [PlacedJob(job.id, 0, job.holding) for job in problem.jobs if job.holding]
    services = [board.reserve(service) for service in problem.services]
    jobs += filter(None, (board.place(job) for job in _in_turn(problem.jobs)))
    warnings = [
        f"FIFO finds only {len(held.gpus[0])} GPUs to reserve for service {service.name}, below its minimum."
        for service, held in zip(problem.services, services, strict=True)
        if len(held.gpus[0]) < service.min_gpus
    ]
    draft = Plan("fifo", 0.0, tuple(jobs), (), tuple(services), warnings=tuple(warnings))
    return explained(problem, draft, {})


class _Board:
    """A set of GPUs is an integer, with one bit for each."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.gpu_index = problem, GpuIndex(problem)
        ends, first = self.gpu_index.busy_until.tolist(), self.gpu_index.first_gpu.tolist()
        self._taken = [
            int("0" + "".join("01"[end > step] for end in reversed(ends)), 2)
            for step in range(problem.horizon_steps)
        ]
        self._limits = _Limits(problem)
        self._gpus_of: dict[str, int] = {}
        self._islands: dict[str, dict[str, list[int]]] = {pool: {} for pool in self.gpu_index.pools}
        for node, low in zip(self.gpu_index.nodes, first, strict=False):
            self._gpus_of[node.name] = (1 << node.gpus) - 1 << low
            self._islands[node.pool].setdefault(node.island, []).append(self._gpus_of[node.name])
        self._run_starts = cache(self._find_run_starts)

    def reserve(self, service: Service) -> ServiceHolding:
        size = service.replica_gpus
        peak = math.ceil(max(service.min_gpus, *service.demand) / size)
        wanted = size * min(peak, service.max_gpus // size)
        gpus: list[int] = []
        for node in self._reservable(service.pool):
            free = list(_members(node & ~self._taken[0]))[::-1]
            gpus += free[: min(len(free) // size * size, wanted - len(gpus))]
        self._take(sum(1 << gpu for gpu in gpus), 0, len(self._taken))
        return ServiceHolding(
            service.name, (tuple(self.gpu_index.names[g] for g in gpus),) * len(self._taken)
        )

    def place(self, job: Job) -> PlacedJob | None:
        options = [
            option
            for size in job.sizes()
            for number, pool in enumerate(self.gpu_index.pools)
            if self.gpu_index.fits(job, size, number) and (option := self._earliest(job, size, pool))
        ]
        if not options:
            return None
        end, size, start, block, pool = min(options)
        self._take(block, start, end)
        gpus = tuple(self.gpu_index.names[gpu] for gpu in _members(block))
        hours = job.hours_on(size, self.problem.pool(pool).speed)
        self._limits.add(PlannedRun(job, gpus, pool, hours, start, end, is_stopped=False))
        return PlacedJob(job.id, start, gpus)

    def _reservable(self, pool: str) -> list[int]:
        """The pool's open nodes from the last, with those that face maintenance at the end."""
        closed = self.problem.under_maintenance(0)
        due = {n for w in self.problem.maintenance if w.overlaps(0, len(self._taken)) for n in w.nodes}
        names = [n.name for n in reversed(self.gpu_index.nodes) if n.pool == pool and n.state == "up"]
        return [self._gpus_of[name] for name in sorted(names, key=due.__contains__) if name not in closed]

    def _earliest(self, job: Job, size: int, pool: str) -> tuple[int, int, int, int, str] | None:
        steps = self.problem.run_steps(job, size, self.problem.pool(pool).speed)
        for start in range(self._limits.release(job), len(self._taken)):
            end = start + steps
            taken = reduce(or_, self._taken[start:end])
            if len(self.gpu_index.names) - taken.bit_count() < size:
                continue
            if not self._limits.team_has_room(job, size, start, end):
                continue
            for node in self._limits.closed_nodes(job, start, end):
                taken |= self._gpus_of.get(node, 0)
            for island, nodes in self._islands[pool].items():
                if job.gpus_per_node:
                    block = _stated_shape(nodes, ~taken, size, min(job.gpus_per_node, size))
                else:
                    block = self._first_block(pool, island, ~taken, size)
                if block:
                    return end, size, start, block, pool
        return None

    def _first_block(self, pool: str, island: str, free: int, size: int) -> int:
        """Going through the nodes in order, the first run inside one, or the first whole ones that add up."""
        starts, smaller_nodes = self._run_starts(pool, island, size)
        for offset in range(size if starts else 0):
            starts &= free >> offset
        run = (starts & -starts) * ((1 << size) - 1)
        whole = 0
        for node in smaller_nodes:
            if node & free == node and (whole | node).bit_count() <= size:
                whole |= node
                if whole.bit_count() == size:
                    return min(run, whole) if run else whole
        return run

    def _find_run_starts(self, pool: str, island: str, size: int) -> tuple[int, list[int]]:
        """The GPUs at which a run of this size can start, and the nodes too small for one."""
        nodes = self._islands[pool][island]
        starts = sum(node & node >> size - 1 for node in nodes)
        return starts, [node for node in nodes if node.bit_count() < size]

    def _take(self, gpus: int, start: int, end: int) -> None:
        self._taken[start:end] = [taken | gpus for taken in self._taken[start:end]]


def _stated_shape(nodes: list[int], free: int, size: int, per_node: int) -> int:
    block = 0
    for node in nodes:
        if (node & free).bit_count() >= per_node:
            block |= sum(1 << gpu for gpu in list(_members(node & free))[:per_node])
            if block.bit_count() == size:
                return block
    return 0


def _members(gpus: int) -> Iterator[int]:
    while gpus:
        yield (gpus & -gpus).bit_length() - 1
        gpus &= gpus - 1


def _in_turn(jobs: Sequence[Job]) -> Iterator[Job]:
    """Waiting jobs in list order, but each after those that it depends on. A cycle's never come."""
    numbers = {job.id: number for number, job in enumerate(jobs) if not job.holding}
    needs = {number: numbers.keys() & jobs[number].after for number in numbers.values()}
    followers = defaultdict(list)
    for number, earlier in needs.items():
        for name in earlier:
            followers[name].append(number)
    ready = [number for number, earlier in needs.items() if not earlier]
    while ready:
        job = jobs[heappop(ready)]
        yield job
        for number in followers[job.id]:
            needs[number].remove(job.id)
            if not needs[number]:
                heappush(ready, number)


class _Limits:
    def __init__(self, problem: Problem) -> None:
        self._problem, horizon = problem, problem.horizon_steps
        self._ends = dict.fromkeys((job.id for job in problem.jobs), horizon)
        self._room = {team.name: [team.most_gpus] * horizon for team in problem.teams}
        self._needy: dict[str, list[PlannedRun]] = defaultdict(list)
        self._closures = bool(problem.maintenance) or any(node.state != "up" for node in problem.nodes)
        for run in running_now(problem):
            self.add(run)

    def add(self, run: PlannedRun) -> None:
        self._ends[run.job.id] = run.end
        if room := self._room.get(run.job.team):
            room[run.start : run.end] = [gpus - len(run.gpus) for gpus in room[run.start : run.end]]
        for node in run.nodes() if run.job.cpus or run.job.memory_gb else ():
            self._needy[node].append(run)

    def release(self, job: Job) -> int:
        return max(0, job.release_step, *(self._ends.get(earlier, 0) for earlier in job.after))

    def team_has_room(self, job: Job, size: int, start: int, end: int) -> bool:
        return job.team not in self._room or min(self._room[job.team][start:end]) >= size

    def closed_nodes(self, job: Job, start: int, end: int) -> set[str]:
        if not (self._closures or job.nodes or job.cpus or job.memory_gb):
            return set()
        problem = self._problem
        closed = {node for w in problem.maintenance if w.overlaps(start, end) for node in w.nodes}
        unfit = (n for n in problem.nodes if not (admits(n, job) and self._has_room(n, job, start, end)))
        return closed | {node.name for node in unfit}

    def _has_room(self, node: Node, job: Job, start: int, end: int) -> bool:
        others = [run for run in self._needy[node.name] if run.start < end and start < run.end]
        for step in {max(start, run.start) for run in others}:
            there = [job, *(run.job for run in others if run.start <= step < run.end)]
            if job.cpus and node.cpus is not None and sum(j.cpus for j in there) > node.cpus:
                return False
            if (
                job.memory_gb
                and node.memory_gb is not None
                and sum(j.memory_gb for j in there) > node.memory_gb
            ):
                return False
        return True
