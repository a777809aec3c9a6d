"""What each waiting job's delay costs, what starting it is worth, and the order that follows."""

from collections.abc import Sequence

import numpy as np

from gpuplan.model.forecasts import KNOT_SECONDS
from gpuplan.model.jobs import JobSpec
from gpuplan.model.plan import Proposal
from gpuplan.model.units import HOUR, WEEK, Floats
from gpuplan.scheduler.context import SchedulingContext

_KNOT_HOURS = KNOT_SECONDS / HOUR
_HOURS_PER_KNOT = np.gradient(_KNOT_HOURS)


def wait_cost(context: SchedulingContext, job: JobSpec) -> float:
    """The cost of one more hour's wait. It grows without limit, so every job outbids the rest in time."""
    parameters = context.parameters
    overdue = max(context.snapshot.time - job.ready, 0) / parameters.patience
    weight = job.priority * context.weights.get(job.team, 1.0)
    return float(parameters.wait_cost * weight * job.gpus**parameters.size_exponent * (1 + overdue**2))


def is_due(context: SchedulingContext, job: JobSpec) -> bool:
    """Whether its deadline is near, and can still be met."""
    if job.id not in context.deadlines:
        return False
    left = context.deadlines[job.id] - context.snapshot.time
    return (
        context.likely_seconds(job) <= left <= context.safe_seconds(job) + context.parameters.deadline_margin
    )


class Queue:
    """The waiting jobs, with an array for each thing that the cycle weighs."""

    def __init__(self, context: SchedulingContext) -> None:
        self.jobs: Sequence[JobSpec] = context.snapshot.waiting
        planning = context.settings.planning
        chances = np.array([context.forecasts.run_times[job.id].chances for job in self.jobs])
        gpus = np.array([job.gpus for job in self.jobs])
        gpu_hours = chances.reshape(-1, len(KNOT_SECONDS)) * _HOURS_PER_KNOT * gpus[:, None]
        decay = 0.5 ** (_KNOT_HOURS / planning.half_life_hours) * (planning.horizon_hours >= _KNOT_HOURS)
        value = np.array([job.priority for job in self.jobs]) * (gpu_hours @ decay)
        self.wait_costs: Floats = np.array([wait_cost(context, job) for job in self.jobs])
        # What starting now gains over not starting within the horizon.
        self.worth: Floats = (
            context.parameters.value_at_stake * value + self.wait_costs * planning.horizon_hours
        )
        self._urgency = self.wait_costs / np.maximum(gpu_hours @ (KNOT_SECONDS <= WEEK), 1e-9)
        self._due = sorted(
            (context.deadlines[job.id], i) for i, job in enumerate(self.jobs) if is_due(context, job)
        )

    def order(self, standing: Proposal) -> list[int]:
        """Indexes of the jobs, by cost of waiting for each GPU-hour needed.

        Jobs that the standing order names keep that order, in the places that they would have had together.
        Those with a near deadline go before all.
        """
        by_urgency: list[int] = np.argsort(-self._urgency, kind="stable").tolist()
        index_of = {job.id: index for index, job in enumerate(self.jobs)}
        named = [index_of[job_id] for job_id in standing.order if job_id in index_of]
        is_named, replacements = set(named), iter(named)
        order = [next(replacements) if index in is_named else index for index in by_urgency]
        return list(dict.fromkeys([*(index for _, index in self._due), *order])) if self._due else order

    def proposal(self, standing: Proposal) -> Proposal:
        return Proposal(tuple(self.jobs[index].id for index in self.order(standing)), standing.sizes)
