"""On a live cluster, each waiting job is also given a range in which it may expect to start.

For an expected wait `w`, the range runs from `(w − step) / 8` to `3 × w + step`. It is that wide because the
run times of the jobs ahead are uncertain. Planned starts move as jobs end early or late, so rely on the
range. A more urgent job that arrives later may still go first.
"""

from gpuplan.model.units import Instant
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.state import StartEstimate


def start_estimates(context: SchedulingContext) -> dict[str, StartEstimate]:
    """From the standing plan, for the jobs that it starts within the week."""
    starts = context.state.plan.starts.items()
    around = {time: estimate_around(context, time) for time in {start.time for _, start in starts} if time}
    return {job_id: around[start.time] for job_id, start in starts if start.time}


def estimate_around(context: SchedulingContext, start: Instant) -> StartEstimate:
    """It is wide, because the run times of the jobs ahead are."""
    now, step = context.snapshot.time, context.settings.step_seconds
    least, most = context.parameters.start_estimate_factors
    return StartEstimate(now + least * max(start - now - step, 0), now + most * (start - now) + step)
