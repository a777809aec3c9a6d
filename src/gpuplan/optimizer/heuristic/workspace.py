"""One problem in arrays, with the memory that the kernels work in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from gpuplan.model.errors import InputError
from gpuplan.model.plan import PlacedJob, ServiceHolding
from gpuplan.model.problem import Problem
from gpuplan.model.units import Floats, Ints
from gpuplan.optimizer.gpu_index import GpuIndex
from gpuplan.optimizer.heuristic.job_arrays import empty_usage, job_arrays, limit_arrays
from gpuplan.optimizer.heuristic.kernels import arrays
from gpuplan.optimizer.heuristic.kernels.search import search
from gpuplan.optimizer.heuristic.kernels.tables import fill_cluster
from gpuplan.optimizer.heuristic.service_arrays import service_arrays

MOST_STEPS = 2**15 - 1  # Cells hold steps in 16 bits.
NO_DRAWS = np.zeros((0, 4))


@dataclass(frozen=True, slots=True)
class Solution:
    """One answer of the heuristic, in arrays.

    `worth` differs from the objective by a constant.
    """

    schedule: arrays.Schedule
    owner: arrays.Cells
    worth: float


class Workspace:
    """One problem in arrays, which the heuristic builds and improves solutions of.

    `stops` has the step at which each running job that is to be stopped gives up its GPUs.
    """

    def __init__(self, problem: Problem, stops: Mapping[str, int] | None = None) -> None:
        if problem.horizon_steps > MOST_STEPS:
            raise InputError(f"The horizon has over {MOST_STEPS:,} steps. Use fewer, longer ones.")
        self.problem = problem
        self.gpu_index = GpuIndex(problem, stops)
        self.waiting, self.jobs = job_arrays(problem, self.gpu_index)
        self.services, self.floors = service_arrays(problem, self.gpu_index)
        self.limits = limit_arrays(problem, self.gpu_index, self.waiting)
        self.cluster = self._cluster()
        self._usage = empty_usage(self.limits)
        self._grid, self._routes = self._empty_grid(), self._empty_routes()
        zeros = np.zeros(len(self.waiting), np.int64)
        self._scratch = self._schedule(zeros, zeros), self._schedule(zeros, zeros)

        no_jobs = self._schedule(zeros[:0], zeros)
        self.idle = Solution(no_jobs, self._routes.owner, np.nan)
        self.idle = self._search(no_jobs, 0, NO_DRAWS, 0.0)
        (self.idle.owner != arrays.NOBODY).cumsum(axis=0, dtype=np.int16, out=self.cluster.wanted[1:])

    def solve(self, order: Ints, option: Ints, avoid_services: bool) -> Solution:
        """Build the jobs in this order, at these sizes."""
        return self._search(self._schedule(order, option, avoid_services), 0, NO_DRAWS, 0.0)

    def improve(self, solution: Solution, draws: Floats, temperature: float) -> Solution:
        """Try one move for each row of random `draws`. The result is never worse."""
        schedule = arrays.Schedule._make(array.copy() for array in solution.schedule)
        return self._search(schedule, len(schedule.order), draws, temperature)

    def placed_jobs(self, solution: Solution) -> list[PlacedJob]:
        stops = self.gpu_index.stops
        placed = [PlacedJob(job.id, 0, job.holding, stops.get(job.id)) for job in self.gpu_index.running]
        schedule, names = solution.schedule, self.gpu_index.names
        starts, sizes = schedule.start.tolist(), self.jobs.size[schedule.taken].tolist()
        gpus, first = schedule.gpus.tolist(), self.jobs.first_slot.tolist()
        for job in schedule.order.tolist():
            if starts[job] != arrays.WAITING:
                block = sorted(gpus[first[job] : first[job] + sizes[job]])
                placed.append(PlacedJob(self.waiting[job].id, starts[job], tuple(names[g] for g in block)))
        return placed

    def holdings(self, solution: Solution) -> list[ServiceHolding]:
        owner = self._owner(solution)
        names, holdings = self.gpu_index.names, []
        for number, service in enumerate(self.problem.services):
            # Most steps repeat another, so each row of flags is turned into names only once.
            flags, width = (owner == number).tobytes(), len(names)
            rows = [flags[step * width : (step + 1) * width] for step in range(len(owner))]
            gpus = {row: tuple(compress(names, row)) for row in set(rows)}
            holdings.append(ServiceHolding(service.name, tuple(map(gpus.__getitem__, rows))))
        return holdings

    def service_counts(self, solution: Solution) -> Ints:
        """[service, step]: GPUs held."""
        owner = self._owner(solution)
        counts = [(owner == number).sum(axis=1) for number in range(len(self.problem.services))]
        return np.array(counts, np.int64).reshape(-1, len(owner))

    def _owner(self, solution: Solution) -> Ints:
        steps, floors = np.arange(self.problem.horizon_steps)[:, None], self.floors
        return np.where((floors.since <= steps) & (steps < floors.until), floors.service, solution.owner)

    def _search(self, schedule: arrays.Schedule, kept: int, draws: Floats, temperature: float) -> Solution:
        tables = self.cluster, self.jobs, self.limits, self.services
        worth = search(
            *tables,
            self._grid,
            self._usage,
            self._routes,
            schedule,
            *self._scratch,
            kept,
            draws,
            -self.idle.worth,
            temperature,
        )
        is_idle = not self._grid.in_the_way[0] and not math.isnan(self.idle.worth)
        return Solution(schedule, self.idle.owner if is_idle else self._routes.owner.copy(), worth)

    def _cluster(self) -> arrays.ClusterArrays:
        gpu_index, services, horizon = self.gpu_index, self.services, self.problem.horizon_steps
        pools, shape = len(gpu_index.pools), (horizon, len(gpu_index.names))
        most_wanted = services.level.max(axis=1) @ services.replica
        cluster = arrays.ClusterArrays(
            first_node=gpu_index.first_node,
            first_island=gpu_index.first_island,
            island_nodes=gpu_index.island_nodes,
            first_gpu=gpu_index.first_gpu,
            smallest_node=min((node.gpus for node in gpu_index.nodes), default=0),
            open_until=gpu_index.open_until,
            reach=gpu_index.reach,
            in_window=gpu_index.in_window if self.problem.maintenance else gpu_index.in_window[:0],
            node=gpu_index.node,
            ready=self.floors.ready,
            until=np.empty(shape, np.int16),
            wanted=np.zeros((horizon + 1, len(gpu_index.names)), np.int16),
            free=np.empty((pools, horizon), np.int64),
            spare=np.empty((pools, horizon), np.int64),
            squeeze=np.empty((pools, horizon, 1 + most_wanted)),
        )
        fill_cluster(cluster, services, self.floors, gpu_index.busy_until, gpu_index.off_limits())
        return cluster

    def _empty_grid(self) -> arrays.Grid:
        (horizon, gpus), pools = self.cluster.until.shape, len(self.gpu_index.pools)
        return arrays.Grid(
            until=np.empty_like(self.cluster.until),
            load=np.empty_like(self.cluster.free),
            in_the_way=np.zeros(1, np.int64),
            no_fit=np.empty((pools, self.jobs.shape.max(initial=0) + 1, horizon), np.int64),
            toll=np.empty(horizon + 1),
            barred=np.zeros(len(self.gpu_index.nodes), np.int64),
            block=np.empty(gpus, np.int64),
            sums=np.empty(gpus + 1, np.int64),
            scores=np.empty(len(self.gpu_index.nodes), np.int64),
        )

    def _empty_routes(self) -> arrays.Routes:
        services, horizon = self.services.level.shape
        return arrays.Routes(
            owner=np.empty_like(self.cluster.until),
            target=np.empty_like(self.services.level),
            due=np.empty((services, horizon + 1), np.int64),
            replicas=np.empty(services, np.int64),
            left=np.empty(services, np.int64),
            held=np.empty_like(self.services.held),
            deadline=np.empty_like(self.services.held),
        )

    def _schedule(self, order: Ints, option: Ints, avoid_services: bool = False) -> arrays.Schedule:
        rows = np.zeros((4, len(option)), np.int64)
        rows[0] = arrays.WAITING
        return arrays.Schedule(
            order=order.copy(),
            option=option.copy(),
            avoid_services=np.array([avoid_services], np.int64),
            start=rows[0],
            pool=rows[1],
            taken=rows[2],
            declined=rows[3],
            gpus=np.zeros(self.jobs.first_slot[-1], np.int64),
            net=np.zeros(len(option)),
        )
