"""The live problem, a schedule that answers it, and the one objective by which both solvers are judged.

Time is a week of lengthening periods, and period 0 is what is left of the current step. Only that period is
ever committed, so only its decisions are whole numbers. Costs are in GPU-hours of work at priority 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuplan.model.units import Floats, Ints


@dataclass(frozen=True, slots=True, eq=False)
class Load:
    """The GPUs that some jobs are expected to hold in each period, which is the last axis.

    `firm` is the part that could not be taken back, as its jobs may not be stopped or have only just begun.
    """

    held: Floats
    firm: Floats


@dataclass(frozen=True, eq=False)
class PoolCapacity:
    """The room for jobs in one pool, and the price of using it.

    A firm load of `loads[period, point]` costs `costs[period, point]`: the services' expected shortfall, and
    the wait of jobs that are yet to arrive. The cost is convex, and linear between the points.
    """

    name: str
    running: Load
    room: Floats  # [period] the most GPUs that jobs may hold
    loads: Floats
    costs: Floats

    def cost(self, firm: Floats) -> Floats:
        """The cost in each period of a firm load."""
        return np.interp(firm + self._offsets, self._points, self.costs.ravel())

    @cached_property
    def _offsets(self) -> Floats:
        """Laying the periods end to end lets one interpolation read them all."""
        return np.asarray(np.arange(len(self.room)) * 4 * (self.loads[0, -1] + 1))

    @cached_property
    def _points(self) -> Floats:
        return (self.loads + self._offsets[:, None]).ravel()


@dataclass(frozen=True, slots=True, eq=False)
class Option:
    """One pool and size at which a class of jobs can run. Arrays have a row for each period of starting."""

    pool: int
    gpus: int
    costs: Floats  # For each job: its wait, its run, the value that is put off, and a missed deadline.
    load: Load
    first_period: int  # The first after period 0 in which it can start.


@dataclass(frozen=True, slots=True, eq=False)
class Stop:
    """What stopping a running job now would cost in lost work, and what it would free."""

    pool: int
    cost: float
    load: Load


@dataclass(frozen=True, slots=True, eq=False)
class JobClass:
    """Waiting jobs that are alike, the most urgent first. An array is one class.

    With `stop` it is one running job instead, which needs a start only if it is stopped. `usage` has
    the index of each usage limit that covers its jobs, and what each job counts for in it.
    """

    jobs: Sequence[str]
    options: Sequence[Option]
    cost_of_never: float
    stop: Stop | None = None
    usage: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Replicas:
    """The GPUs that a service can hold in step 0, within its floor and swap cap, and the shortfall's cost."""

    service: str
    gpus: Ints  # Rising, by one replica.
    costs: Floats


@dataclass(frozen=True, slots=True)
class Limit:
    """Something of which step 0 has only so much: a pool's GPUs, its blocks of a size, a team's quota.

    Each mapping says how much of it one start of an option, one stop or one GPU of a service takes.
    """

    most: float
    starts: dict[Option, float]
    stops: dict[JobClass, float]
    services: dict[Replicas, float]


@dataclass(frozen=True, slots=True, eq=False)
class Schedule:
    """An answer: how many jobs start with each option in each period, what is stopped, what services hold."""

    starts: dict[Option, Floats]
    stops: frozenset[JobClass]
    replicas: dict[Replicas, int]

    def to_start(self, job_class: JobClass) -> float:
        """How many jobs of the class it leaves without a start."""
        jobs = job_class in self.stops if job_class.stop else len(job_class.jobs)
        return jobs - sum(float(self.starts[o].sum()) for o in job_class.options if o in self.starts)


@dataclass(frozen=True, slots=True, eq=False)
class LiveProblem:
    """What to start, stop and scale. `hours` is the time until each period begins, and the last one ends.

    `headroom[limit, period]` is what the running jobs are expected to leave of each usage limit.
    """

    hours: Floats
    pools: Sequence[PoolCapacity]
    classes: Sequence[JobClass]
    services: Sequence[Replicas]
    headroom: Floats

    def headroom_after(self, schedule: Schedule) -> Floats:
        """What is left of `headroom` beside all that the schedule starts."""
        left = self.headroom.copy()
        for job_class in self.classes:
            for limit, amount in job_class.usage:
                for option in filter(schedule.starts.__contains__, job_class.options):
                    left[limit] -= amount / option.gpus * schedule.starts[option] @ option.load.held
        return left

    def loads(self, schedule: Schedule) -> list[Load]:
        """For each pool, the load of its running jobs and of all that the schedule starts."""
        held = [pool.running.held.copy() for pool in self.pools]
        firm = [pool.running.firm.copy() for pool in self.pools]
        for option, jobs in schedule.starts.items():
            held[option.pool] += jobs @ option.load.held
            firm[option.pool] += jobs @ option.load.firm
        for stop in (each.stop for each in self.classes if each.stop and each in schedule.stops):
            held[stop.pool] -= stop.load.held
            firm[stop.pool] -= stop.load.firm
        return [Load(*pair) for pair in zip(held, (np.maximum(f, 0) for f in firm), strict=True)]

    def cost(self, schedule: Schedule) -> float:
        """The objective: all that a schedule loses, beside every job starting now at no risk to anyone.

        That is each job's wait until it should end, the value of work that is put off, the chance of missed
        deadlines, the work that stops lose, the services' expected shortfall, and the wait of later arrivals.
        The shortfall that the running jobs already make likely is nobody's decision, and is left out.
        """
        starting = sum(float(jobs @ option.costs) for option, jobs in schedule.starts.items())
        never = sum(schedule.to_start(each) * each.cost_of_never for each in self.classes)
        stopping = sum(each.stop.cost for each in self.classes if each.stop and each in schedule.stops)
        crowding = sum(
            float((pool.cost(load.firm) - pool.cost(pool.running.firm)).sum())
            for pool, load in zip(self.pools, self.loads(schedule), strict=True)
        )
        shortfall = sum(float(np.interp(n, each.gpus, each.costs)) for each, n in schedule.replicas.items())
        return starting + never + stopping + crowding + shortfall
