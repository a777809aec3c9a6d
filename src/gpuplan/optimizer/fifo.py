"""The FIFO baseline for problems: reserve each service's peak, then give each job its soonest finish."""

import math
from functools import lru_cache, reduce
from operator import or_

from gpuplan.model.cluster import Node
from gpuplan.model.eligibility import Occupancy
from gpuplan.model.placement import cheapest_block
from gpuplan.model.plan import PlacedJob, Plan, ServiceHolding
from gpuplan.model.problem import Job, Problem, Service, dependencies_first
from gpuplan.model.runs import PlannedRun, running_now
from gpuplan.optimizer.explanations.reasons import explained
from gpuplan.optimizer.gpu_index import GpuIndex


def solve_fifo(problem: Problem) -> Plan:
    """Reserve each service's peak for the whole horizon, then give each job in turn its soonest finish.

    Jobs go in list order, each after its dependencies, and none is stopped. The reservation predates step 0,
    so that step's swap cap does not apply. Every other rule does.
    """
    board = _Board(problem)
    jobs = [PlacedJob(job.id, 0, job.holding) for job in problem.jobs if job.holding]
    services = [board.reserve(service) for service in problem.services]
    jobs += filter(
        None, map(board.place, dependencies_first([job for job in problem.jobs if not job.holding]))
    )
    warnings = [
        f"FIFO finds only {len(held.gpus[0])} GPUs to reserve for service {service.name}, below its minimum."
        for service, held in zip(problem.services, services, strict=True)
        if len(held.gpus[0]) < service.min_gpus
    ]
    draft = Plan("fifo", 0.0, tuple(jobs), (), tuple(services), warnings=tuple(warnings))
    return explained(problem, draft, {})


class _Board:
    """What is taken in each step, as FIFO fills it in. A set of GPUs is an integer, with one bit for each."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._index = problem, GpuIndex(problem)
        self._rules, horizon = self._index.eligibility, problem.horizon_steps
        ends = self._index.busy_until.tolist()
        self._taken = [sum(1 << gpu for gpu, end in enumerate(ends) if end > step) for step in range(horizon)]
        self._occupancy = [Occupancy() for _ in range(horizon)]
        self._ends = dict.fromkeys((job.id for job in problem.jobs), horizon)
        firsts = zip(self._index.nodes, self._index.first_gpu.tolist(), strict=False)
        self._first_gpu: dict[str, int] = {node.name: first for node, first in firsts}
        self._node_of = [node for node in self._index.nodes for _ in range(node.gpus)]
        for run in running_now(problem):
            self._count(run)

    def reserve(self, service: Service) -> ServiceHolding:
        size, horizon = service.replica_gpus, self._problem.horizon_steps
        peak = math.ceil(max(service.min_gpus, *service.demand) / size)
        wanted = size * min(peak, service.max_gpus // size)
        gpus: list[int] = []
        for node in self._reservable(service.pool):
            free = _members(self._gpus_of(node) & ~self._taken[0])[::-1]
            gpus += free[: min(len(free) // size * size, wanted - len(gpus))]
        self._take(gpus, 0, horizon)
        return ServiceHolding(service.name, (tuple(self._index.names[gpu] for gpu in gpus),) * horizon)

    def place(self, job: Job) -> PlacedJob | None:
        options = [
            option
            for size in job.sizes()
            for number, pool in enumerate(self._index.pools)
            if self._index.fits(job, size, number) and (option := self._earliest(job, size, pool))
        ]
        if not options:
            return None
        end, size, start, gpus, pool = min(options)
        self._take(gpus, start, end)
        names = tuple(self._index.names[gpu] for gpu in gpus)
        hours = job.hours_on(size, self._problem.pool(pool).speed)
        self._count(PlannedRun(job, names, pool, hours, start, end, is_stopped=False))
        return PlacedJob(job.id, start, names)

    def _reservable(self, pool: str) -> list[Node]:
        """The pool's open nodes from the last, with those that face maintenance at the end."""
        closed, due = (self._rules.closed_nodes(0, end) for end in (1, self._problem.horizon_steps))
        nodes = [n for n in reversed(self._index.nodes) if n.pool == pool and n.state == "up"]
        return sorted((node for node in nodes if node.name not in closed), key=lambda node: node.name in due)

    def _earliest(self, job: Job, size: int, pool: str) -> tuple[int, int, int, list[int], str] | None:
        """The job's end, size, start, GPUs and pool, if it starts as soon as it can."""
        steps = self._problem.run_steps(job, size, self._problem.pool(pool).speed)
        usable = sum(self._gpus_of(node) for node in self._rules.usable_nodes(job) if node.pool == pool)
        release = max(0, job.release_step, *(self._ends.get(earlier, 0) for earlier in job.after))
        for start in range(release, self._problem.horizon_steps):
            end = start + steps
            free = usable & ~reduce(or_, self._taken[start:end])
            if free.bit_count() >= size and (gpus := self._first_block(job, size, free, start, end)):
                return end, size, start, gpus, pool
        return None

    def _first_block(self, job: Job, size: int, free: int, start: int, end: int) -> list[int]:
        """The GPUs of the block that ends first, going through the nodes in order."""
        moments, closed = self._occupancy[start:end], self._rules.closed_nodes(start, end)
        if job.team in self._rules.teams and not all(self._rules.within_cap(job, size, m) for m in moments):
            return []
        nodes, room, left = [], {}, free
        while left:
            node = self._node_of[(left & -left).bit_length() - 1]
            own = left >> self._first_gpu[node.name] & (1 << node.gpus) - 1
            left ^= own << self._first_gpu[node.name]
            is_crowded = job.minds_neighbours and any(moment.shortage(job, node) for moment in moments)
            if node.name not in closed and not is_crowded:
                nodes.append(node)
                room[node.name] = own.bit_count() if job.gpus_per_node else _longest_run(own)
        block = cheapest_block(nodes, size, job.gpus_per_node, lambda n, _: self._first_gpu[n.name], room)
        gpus = []
        for node, count in zip(block.nodes, block.gpus, strict=True) if block else ():
            own_gpus = _members(free & self._gpus_of(node))
            gpus += own_gpus[:count] if job.gpus_per_node else _first_run(own_gpus, count)
        return gpus

    def _gpus_of(self, node: Node) -> int:
        return (1 << node.gpus) - 1 << self._first_gpu[node.name]

    def _take(self, gpus: list[int], start: int, end: int) -> None:
        block = sum(1 << gpu for gpu in gpus)
        self._taken[start:end] = [taken | block for taken in self._taken[start:end]]

    def _count(self, run: PlannedRun) -> None:
        self._ends[run.job.id], nodes = run.end, run.nodes()
        for moment in self._occupancy[run.start : run.end]:
            moment.add(run.job, nodes, len(run.gpus))


def _members(gpus: int) -> list[int]:
    members = []
    while gpus:
        members.append((gpus & -gpus).bit_length() - 1)
        gpus &= gpus - 1
    return members


@lru_cache(maxsize=1024)
def _longest_run(gpus: int) -> int:
    """How many of them lie side by side, as a job that states no shape needs them."""
    return max(map(len, f"{gpus:b}".split("0")))


def _first_run(gpus: list[int], count: int) -> list[int]:
    return next(gpus[i : i + count] for i, gpu in enumerate(gpus) if gpus[i + count - 1] == gpu + count - 1)
