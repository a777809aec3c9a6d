"""What a planner is asked to solve. A problem file is the certain case, with no risk or waiting cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gpuplan.model.cluster import DEFAULT_POOL, Node, Pool, Team
from gpuplan.model.forecasts import SurvivalCurve
from gpuplan.model.jobs import DEFAULT_SPEEDUP, JobKind
from gpuplan.model.units import Floats


@dataclass(frozen=True, slots=True)
class Job:
    """A job runs in one of `pools` (any, if none is named), on `gpus_per_node` GPUs of each node if set.

    The hard rules take `hours` as its run time; `survival`, its run time on `gpus` GPUs, only prices risk.
    `wait_cost` is charged for each hour until it starts or the horizon ends. `min_gpus` is one of its sizes.

    It may use only `nodes`, if any are named, and needs `cpus` and `memory_gb` on each that it uses. It
    starts once the jobs in `after` have ended, and should end by the start of `deadline_step`. Only if it is
    `checkpointable` may it be stopped, which loses `lost_hours` of its work.
    """

    id: str
    gpus: int
    hours: float
    kind: JobKind | None = None
    priority: float = 1.0
    min_gpus: int = 0
    max_gpus: int | None = None
    speedup: float = DEFAULT_SPEEDUP
    release_step: int = 0
    holding: tuple[str, ...] = ()
    pools: tuple[str, ...] = ()
    gpus_per_node: int | None = None
    wait_cost: float = 0.0
    survival: SurvivalCurve | None = None
    team: str = ""
    nodes: tuple[str, ...] = ()
    gpu_memory_gb: float = 0.0
    cpus: float = 0.0
    memory_gb: float = 0.0
    deadline_step: int | None = None
    after: tuple[str, ...] = ()
    checkpointable: bool = False
    lost_hours: float = 0.5

    def sizes(self) -> list[int]:
        if self.holding:
            return [len(self.holding)]
        return doublings(max(self.gpus, self.min_gpus), self.max_gpus)

    def hours_on(self, size: int, speed: float = 1.0) -> float:
        """A running job's `hours` are those that it has left where it is."""
        if self.holding:
            return self.hours
        return self.hours / (speed * acceleration(self.gpus, size, self.speedup))

    def may_use(self, pool: str) -> bool:
        return not self.pools or pool in self.pools


@dataclass(frozen=True, slots=True)
class Service:
    """It holds whole replicas, each inside one node. `swaps_spent` comes off the cap of step 0."""

    name: str
    demand: tuple[float, ...]
    min_gpus: int
    max_gpus: int
    swap_cap: int
    priority: float = 1.0
    holding: tuple[str, ...] = ()
    pool: str = DEFAULT_POOL
    replica_gpus: int = 1
    swaps_spent: int = 0

    def swaps_allowed(self, step: int) -> int:
        return self.swap_cap if step else max(0, self.swap_cap - self.swaps_spent)


@dataclass(frozen=True, slots=True)
class MaintenanceSteps:
    """Maintenance of these nodes, from `start_step` up to `end_step`. It may lie past the horizon."""

    name: str
    start_step: int
    end_step: int
    nodes: tuple[str, ...]

    def overlaps(self, start: int, end: int) -> bool:
        return start < self.end_step and self.start_step < end


@dataclass(frozen=True, slots=True, eq=False)
class RiskTable:
    """The price of the shortfall to be expected if jobs outlast their planned hours, or demand its forecast.

    `cost[pool][period, gpus]` is paid when the jobs that the plan starts are expected to hold that many GPUs
    at `hours[period]` from now. Each row starts at zero, rises, is convex, and is linear between whole GPUs.
    It has a column for each GPU of the pool and keeps its last slope beyond. Periods run past the horizon.
    """

    hours: Floats
    cost: Mapping[str, Floats]

    def price(self, pool: str, load: Floats) -> float:
        """The cost of a load, given for each period."""
        cost, periods = self.cost[pool], np.arange(len(self.hours))
        below = np.minimum(load.astype(np.int64), cost.shape[1] - 2)
        low, high = cost[periods, below], cost[periods, below + 1]
        return float((low + (high - low) * (load - below)).sum())


@dataclass(frozen=True, slots=True)
class Problem:
    nodes: tuple[Node, ...]
    services: tuple[Service, ...] = ()
    jobs: tuple[Job, ...] = ()
    step_minutes: float = 30
    horizon_steps: int = 48
    half_life_hours: float = 12
    penalty: float = 8
    risk: RiskTable | None = None
    pools: tuple[Pool, ...] = ()
    teams: tuple[Team, ...] = ()
    maintenance: tuple[MaintenanceSteps, ...] = ()

    @property
    def step_hours(self) -> float:
        return self.step_minutes / 60

    @property
    def decay(self) -> float:
        """What work is worth, as a share of the same work a step earlier."""
        return math.pow(0.5, self.step_hours / self.half_life_hours)

    def pool(self, name: str) -> Pool:
        return next((pool for pool in self.pools if pool.name == name), None) or Pool(name)

    def suits(self, job: Job, pool: str) -> bool:
        return job.may_use(pool) and self.pool(pool).has_memory(job.gpu_memory_gb)

    def under_maintenance(self, step: int) -> set[str]:
        return {
            node for window in self.maintenance if window.overlaps(step, step + 1) for node in window.nodes
        }

    def run_steps(self, job: Job, size: int, speed: float = 1.0) -> int:
        return max(1, math.ceil(job.hours_on(size, speed) / self.step_hours - 1e-9))


def doublings(gpus: int, max_gpus: int | None) -> list[int]:
    sizes = [gpus]
    while sizes[-1] * 2 <= (max_gpus or gpus):
        sizes.append(sizes[-1] * 2)
    return sizes


def acceleration(gpus: int, size: int, speedup: float = DEFAULT_SPEEDUP) -> float:
    """How many times faster a job that asked for `gpus` runs on `size`."""
    return math.pow(speedup, math.log2(size / gpus))
