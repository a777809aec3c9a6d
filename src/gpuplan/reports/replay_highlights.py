"""The demo's three highlights of a replay in full mode: a MILP decision, a stopped job, and the saving.

Each is the replay's best of its kind, and says how many there were in all.
"""

from gpuplan.model.units import HOUR, Instant, iso
from gpuplan.model.wording import counted, gpu_count
from gpuplan.reports.formatting import hours, span
from gpuplan.simulation.metrics import ReplayMetrics, Trace


def milp_decision(trace: Trace) -> str:
    steps = counted((trace.end - trace.start) / trace.settings.step_seconds, "step")
    if not trace.followed:
        return f"The MILP found no clearly better plan than the heuristic's in any of the {steps}."
    best = max(trace.followed, key=lambda proposal: proposal.gain)
    return (
        f"The MILP's plan was committed in {len(trace.followed)} of {steps}, and the heuristic's in the "
        f"rest. It gained most at {_moment(best.step_start)}, where it cut the expected cost of waiting and "
        f"of unmet demand from {best.heuristic_cost:z,.0f} to {best.cost:z,.0f}. "
        f"This is how its step differed from the heuristic's. {' '.join(best.changes)}"
    )


def stopped_job(trace: Trace, metrics: ReplayMetrics) -> str:
    """Of the jobs that gave way for at least a step and then went on, the one that kept the most work."""
    starts = {(attempt.job.id, attempt.number): attempt.started for attempt in trace.attempts}
    reasons = {(stop.job_id, time): stop.reason.text for time, stop in trace.stops if stop.reason}
    pauses = [
        (attempt, attempt.ended, resumed)
        for attempt in trace.attempts
        if attempt.ended
        and (attempt.job.id, attempt.ended) in reasons  # A failed node ends an attempt too.
        and (resumed := starts.get((attempt.job.id, attempt.number + 1), 0)) - attempt.ended
        >= trace.settings.step_seconds
    ]
    in_all = f"In all, {counted(metrics.stops, 'stop')} lost {counted(metrics.lost_gpu_hours, 'GPU-hour')}."
    if not pauses:
        return in_all
    best, ended, resumed = max(pauses, key=lambda pause: trace.useful_gpu_seconds(pause[0]))
    ran = ended - best.started
    return (
        f"Job {best.job.id} was stopped at {_moment(ended)}, after {span(ran)} on {gpu_count(best.gpus)}. "
        f"{reasons[best.job.id, ended]} It lost {span(ran - trace.saved_seconds(best))} of work, and went on "
        f"from its checkpoint {span(resumed - ended)} later. {in_all}"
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


def _moment(time: Instant) -> str:
    return iso(round(time))[:16].replace("T", " ")
