"""The baseline: reserve each service's peak all day, then give each job in turn its soonest finish."""

import math
from collections.abc import Iterator
from functools import cache, reduce
from operator import or_

from gpuplan.domain.plan import PlacedJob, Plan, ServiceHolding
from gpuplan.domain.problem import Job, Problem, Service
from gpuplan.domain.runs import Run
from gpuplan.planning.explanation import explained
from gpuplan.planning.fifo_limits import Limits, in_turn
from gpuplan.planning.layout import Layout


def solve_fifo(problem: Problem) -> Plan:
    board = _Board(problem)
    jobs = [PlacedJob(job.id, 0, job.holding) for job in problem.jobs if job.holding]
    services = [board.reserve(service) for service in problem.services]
    jobs += filter(None, (board.place(job) for job in in_turn(problem.jobs)))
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
        self.problem, self.layout = problem, Layout(problem)
        ends, first = self.layout.busy_until.tolist(), self.layout.first_gpu.tolist()
        self._taken = [
            int("0" + "".join("01"[end > step] for end in reversed(ends)), 2)
            for step in range(problem.horizon_steps)
        ]
        self._limits = Limits(problem)
        self._gpus_of: dict[str, int] = {}
        self._islands: dict[str, dict[str, list[int]]] = {pool: {} for pool in self.layout.pools}
        for node, low in zip(self.layout.nodes, first, strict=False):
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
        return ServiceHolding(service.name, (tuple(self.layout.names[g] for g in gpus),) * len(self._taken))

    def place(self, job: Job) -> PlacedJob | None:
        options = [
            option
            for size in job.sizes()
            for number, pool in enumerate(self.layout.pools)
            if self.layout.fits(job, size, number) and (option := self._earliest(job, size, pool))
        ]
        if not options:
            return None
        end, size, start, block, pool = min(options)
        self._take(block, start, end)
        gpus = tuple(self.layout.names[gpu] for gpu in _members(block))
        hours = job.hours_on(size, self.problem.pool(pool).speed)
        self._limits.add(Run(job, gpus, pool, hours, start, end, is_stopped=False))
        return PlacedJob(job.id, start, gpus)

    def _reservable(self, pool: str) -> list[int]:
        """The pool's open nodes from the last, with those that face maintenance at the end."""
        closed = self.problem.under_maintenance(0)
        due = {n for w in self.problem.maintenance if w.overlaps(0, len(self._taken)) for n in w.nodes}
        names = [n.name for n in reversed(self.layout.nodes) if n.pool == pool and n.state == "up"]
        return [self._gpus_of[name] for name in sorted(names, key=due.__contains__) if name not in closed]

    def _earliest(self, job: Job, size: int, pool: str) -> tuple[int, int, int, int, str] | None:
        steps = self.problem.run_steps(job, size, self.problem.pool(pool).speed)
        for start in range(self._limits.release(job), len(self._taken)):
            end = start + steps
            taken = reduce(or_, self._taken[start:end])
            if len(self.layout.names) - taken.bit_count() < size:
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
