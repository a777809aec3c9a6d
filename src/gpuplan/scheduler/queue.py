"""What each waiting job's delay costs, what starting it is worth, and the order that follows.

An hour's wait costs `wait_cost × priority × gpus ^ size_exponent × (1 + (age / patience)²)` GPU-hours, times
the team's fair-share weight. A job's urgency is that cost for each GPU-hour that it is expected to need.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from gpuplan.model.forecasts import KNOT_SECONDS, chances_after
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import HOUR, WEEK, Floats, Ints
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.state import PlannedStart, StandingPlan

T = TypeVar("T")

_KNOT_HOURS = KNOT_SECONDS / HOUR
_HOURS_PER_KNOT = np.gradient(_KNOT_HOURS) * (KNOT_SECONDS <= WEEK)
_UNPLANNED = PlannedStart(place=-1)


def is_near_deadline(context: SchedulingContext, job: JobSpec) -> bool:
    """Whether its deadline is near, and can still be met."""
    if job.id not in context.deadlines:
        return False
    left = context.deadlines[job.id] - context.snapshot.time
    return (
        context.likely_seconds(job) <= left <= context.safe_seconds(job) + context.parameters.deadline_margin
    )


class Queue:
    """Jobs that want GPUs, with an array for each thing that is weighed. Each job is known by its index.

    By default they are the waiting jobs. There can be many thousands, so nothing here loops over them.
    Running jobs are ranked in the same way, by what is left of them once they have `done` so many seconds.
    """

    def __init__(
        self, context: SchedulingContext, jobs: Sequence[JobSpec] | None = None, done: Floats | None = None
    ) -> None:
        self._context, parameters = context, context.parameters
        self.jobs = jobs = context.snapshot.waiting if jobs is None else jobs
        self.ids: list[str] = list(map(attrgetter("id"), jobs))
        curves = list(map(context.forecasts.run_times.__getitem__, self.ids))
        # The jobs of an array share one curve.
        self.curves, self.curve_of = _distinct(curves)
        self.chances: Floats = np.array([c.chances for c in self.curves]).reshape(-1, len(KNOT_SECONDS))
        self.waited = context.seconds_waited(jobs) / HOUR
        if done is not None:
            self.curves, self.curve_of = curves, np.arange(len(jobs))
            self.chances, self.waited = chances_after(curves, done), np.maximum(self.waited - done / HOUR, 0)
        self.may_stop = np.fromiter(map(context.settings.may_stop, jobs), bool)
        self.gpus: Ints = np.fromiter(map(attrgetter("gpus"), jobs), np.int64)
        self.states_shape = np.fromiter(map(attrgetter("gpus_per_node"), jobs), bool)
        self.priority = _floats(map(attrgetter("priority"), jobs))
        self.hours: Floats = np.maximum(self.chances @ _HOURS_PER_KNOT, 1e-9)[self.curve_of]
        fair = _floats(context.weights.get(job.team, 1.0) for job in jobs) if context.weights else 1.0
        self.first_wait_costs = parameters.hourly_wait_cost(self.priority * fair, self.gpus)
        # It grows without limit, so every job outbids the rest in time.
        self.wait_costs: Floats = self.first_wait_costs * (
            1 + (self.waited * HOUR / parameters.patience) ** 2
        )
        hours = self.hours
        if context.settings.planning.preempt_for_jobs and self.may_stop.any():
            trials = _hours_per_ending(self.chances, parameters.shortest_trial)[self.curve_of]
            hours = np.where(self.may_stop, trials, hours)
        self.urgency: Floats = self.wait_costs / (self.gpus * hours)

    def may_use(self, pool: str) -> NDArray[np.bool_]:
        named, choice_of = self._choices_of_pools
        return np.array([not pools or pool in pools for pools in named], bool)[choice_of]

    @cached_property
    def _choices_of_pools(self) -> tuple[list[tuple[str, ...]], Ints]:
        return _distinct(list(map(attrgetter("pools"), self.jobs)))

    def costs(self, indexes: Ints, pace: Floats, delays: Floats) -> Floats:
        """`[job, delay]`: the cost of starting after that many hours, and then running at `pace`.

        It is the cost of the time until the job ends, less the decayed value of its work.
        """
        parameters, half_life = self._context.parameters, self._context.settings.planning.half_life_hours
        waited, patience = self.waited[indexes, None], parameters.patience / HOUR
        aging = ((waited + delays) ** 3 - waited**3) / (3 * patience**2)
        hours = delays + aging + (self.hours[indexes] / pace)[:, None]
        decay = 0.5 ** (_KNOT_HOURS / pace[:, None] / half_life)
        work = self.gpus[indexes] * ((self.chances[self.curve_of[indexes]] * decay) @ _HOURS_PER_KNOT)
        value = (parameters.value_at_stake * self.priority[indexes] * work)[:, None] * 0.5 ** (
            delays / half_life
        )
        return np.asarray(self.first_wait_costs[indexes, None] * hours - value)

    def worth(self, indexes: Ints) -> Floats:
        """What starting each job now gains over not starting it within the horizon."""
        delays = np.array([0, self._context.settings.planning.horizon_hours])
        return np.diff(self.costs(indexes, np.ones(len(indexes)), delays))[:, 0]

    def order(self, plan: StandingPlan | None = None) -> Ints:
        """Indexes of the jobs, by cost of waiting for each GPU-hour needed.

        Jobs that the plan knows keep its order, in the places that they would have had together. Those with a
        near deadline go before all.
        """
        order = np.argsort(-self.urgency, kind="stable")
        if plan and plan.starts:
            planned = map(plan.starts.get, self.ids, repeat(_UNPLANNED))
            places = np.fromiter(map(attrgetter("place"), planned), np.int64)
            known = order[is_known := places[order] >= 0]
            order[is_known] = known[np.argsort(places[known], kind="stable")]
        if not (deadlines := self._context.deadlines):
            return order
        due = sorted(
            (deadlines[job.id], i) for i, job in enumerate(self.jobs) if is_near_deadline(self._context, job)
        )
        first = np.array([index for _, index in due], np.int64)
        return np.concatenate([first, order[~np.isin(order, first)]])


def _hours_per_ending(chances: Floats, shortest: float) -> Floats:
    """The inverse of each curve's Gittins index, which ranks a job that can be tried and then stopped.

    It is the least ratio, over all trials of `shortest` seconds or more, of the hours that the trial is
    expected to take to the chance that the job ends in it.
    """
    trials = (shortest <= KNOT_SECONDS) & (KNOT_SECONDS <= WEEK)
    spent = (chances * _HOURS_PER_KNOT).cumsum(axis=1)[:, trials]
    return np.asarray(np.maximum(spent / np.maximum(1 - chances[:, trials], 1e-9), 1e-9).min(axis=1))


def _distinct(values: Sequence[T]) -> tuple[list[T], Ints]:
    """The different values, and the index among them of each."""
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, values), np.int64)


def _floats(values: Iterable[float]) -> Floats:
    return np.fromiter(values, np.float64)
