"""The demo's three highlights of a replay in full mode: a MILP decision, a stopped job, and the saving.

Each is the replay's best of its kind, and says how many there were in all.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from gpuplan.model.jobs import Attempt
from gpuplan.model.units import HOUR, Instant
from gpuplan.model.wording import counted, gpu_count, utc_minute
from gpuplan.reports.formatting import hours, span
from gpuplan.simulation.metrics import ReplayMetrics, Trace


def milp_decision(trace: Trace) -> str:
    steps = counted((trace.end - trace.start) / trace.settings.step_seconds, "step")
    if not trace.followed:
        return f"The MILP found no clearly better plan than the heuristic's in any of the {steps}."
    best = max(trace.followed, key=lambda proposal: proposal.gain)
    return (
        f"The MILP's plan was committed in {len(trace.followed)} of {steps}, and the heuristic's in the "
        f"rest. It gained most at {utc_minute(best.step_start)}, where it cut the expected cost of waiting "
        f"and of unmet demand from {best.heuristic_cost:z,.0f} to {best.cost:z,.0f}. "
        f"This is how its step differed from the heuristic's. {' '.join(best.changes)}"
    )


def stopped_job(trace: Trace, metrics: ReplayMetrics) -> str:
    """Of the jobs that gave way for at least a step and then went on, the one that kept the most work."""
    in_all = f"In all, {counted(metrics.stops, 'stop')} lost {counted(metrics.lost_gpu_hours, 'GPU-hour')}."
    best = max(_pauses(trace), key=lambda pause: trace.useful_gpu_seconds(pause.attempt), default=None)
    if best is None:
        return in_all
    attempt, ran = best.attempt, best.stopped - best.attempt.started
    return (
        f"Job {attempt.job.id} was stopped at {utc_minute(best.stopped)}, after {span(ran)} on "
        f"{gpu_count(attempt.gpus)}. {best.reason} It lost {span(ran - trace.saved_seconds(attempt))} of "
        f"work, and went on from its checkpoint {span(best.resumed - best.stopped)} later. {in_all}"
    )


def saving(trace: Trace, metrics: ReplayMetrics, first_fit: ReplayMetrics) -> str:
    peak = sum(service.max_gpus for service in trace.settings.services)
    coverages = map(trace.coverage, trace.settings.services)
    held = sum(covered.gpu_seconds(covered.held) for covered in coverages) / (trace.end - trace.start)
    freed = (peak - held) * (trace.end - trace.start) / HOUR
    more = metrics.batch_gpu_hours - first_fit.batch_gpu_hours
    return (
        f"First fit reserves {gpu_count(peak)} for inference around the clock. gpuplan held {held:.1f} on "
        f"average, which freed {counted(freed, 'GPU-hour')}. After what the stops lost, jobs did "
        f"{counted(abs(more), 'GPU-hour')} {'more' if more >= 0 else 'less'} work, and waited "
        f"{hours(metrics.mean_wait_hours)} on average, against {hours(first_fit.mean_wait_hours)}."
    )


@dataclass(frozen=True, slots=True)
class _Pause:
    attempt: Attempt
    stopped: Instant
    resumed: Instant
    reason: str


def _pauses(trace: Trace) -> Iterator[_Pause]:
    """The stops that lasted at least a step, after which the job went on."""
    starts = {(attempt.job.id, attempt.number): attempt.started for attempt in trace.attempts}
    reasons = {(stop.job_id, time): stop.reason.text for time, stop in trace.stops if stop.reason}
    for attempt in trace.attempts:
        stopped, resumed = attempt.ended, starts.get((attempt.job.id, attempt.number + 1))
        if stopped is None or resumed is None or resumed - stopped < trace.settings.step_seconds:
            continue
        if reason := reasons.get((attempt.job.id, stopped)):  # A failed node ends an attempt too.
            yield _Pause(attempt, stopped, resumed, reason)
