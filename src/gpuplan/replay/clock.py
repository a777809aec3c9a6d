"""Driving a policy over a case: it is called at every arrival, ending and step."""

from collections.abc import Callable
from dataclasses import replace

from gpuplan.clusters.simulated import SimulatedCluster
from gpuplan.control.memory import Memory, Promise
from gpuplan.control.policy import Policy
from gpuplan.domain.snapshot import StartJob
from gpuplan.history.demand import samples
from gpuplan.history.jobs import submissions, to_instants
from gpuplan.replay.case import Case
from gpuplan.replay.foresight import Foresight
from gpuplan.replay.seating import room_for
from gpuplan.reporting.trace import Trace


def simulate(
    case: Case, policy: Policy, foresight: Foresight, on_progress: Callable[[float], None] = lambda _: None
) -> Trace:
    """`on_progress` is told the share of the case that is done."""
    settings, jobs = case.settings, list(submissions(case.arrivals))
    cluster = SimulatedCluster(settings, outages=case.outages)
    cluster.report_demand(samples(case.demand))
    for job, run_seconds, outcome in zip(
        jobs, case.arrivals["run_seconds"], case.arrivals["outcome"], strict=True
    ):
        cluster.submit(job, run_seconds, outcome)

    if case.carried:
        _resume_running(case, cluster, foresight)

    state, memory, now, ended_seen = cluster.state, Memory(), case.start, 0
    first_forecasts: dict[str, tuple[float, float]] = {}
    promises: dict[str, Promise] = {}
    while now < case.end:
        snapshot = cluster.observe(now)
        forecasts = foresight.forecasts(snapshot, state.ended[ended_seen:])
        ended_seen = len(state.ended)
        for job in snapshot.waiting if forecasts.run_times else ():
            if job.id not in first_forecasts:
                curve = forecasts.run_times[job.id]
                first_forecasts[job.id] = curve.quantile(0.5), curve.quantile(0.9)
        decision = policy(settings, snapshot, forecasts, memory)
        cluster.apply(decision.actions)
        for action in decision.actions:
            if isinstance(action, StartJob):
                foresight.started(state.running[action.job_id])
        memory = decision.memory
        if decision.plan:
            promises = {**memory.promises, **promises}
        now = min(cluster.next_event(), settings.step_start(now) + settings.step_seconds)
        on_progress(min((now - case.start) / (case.end - case.start), 1))

    unfinished = [replace(attempt, ended=state.ends[job_id]) for job_id, attempt in state.running.items()]
    attempts = [*state.ended, *unfinished]
    return Trace(
        settings,
        case.start,
        case.end,
        [job for job in jobs if job.id not in case.carried],
        attempts,
        state.holdings,
        state.demand,
        first_forecasts,
        promises,
        {job_id: fate.run_seconds for job_id, fate in state.fates.items() if job_id not in state.running},
        case.outages,
    )


def _resume_running(case: Case, cluster: SimulatedCluster, foresight: Foresight) -> None:
    """A history names no nodes, so the largest jobs are seated first. Any that finds no room queues again."""
    snapshot = cluster.observe(case.start)
    foresight.forecasts(snapshot, ())
    started = dict(zip(case.arrivals["id"], to_instants(case.arrivals["started"]), strict=True))
    running = [job for job in snapshot.waiting if job.id in case.carried and started[job.id] <= case.start]
    for job in sorted(running, key=lambda job: -job.gpus):
        if block := room_for(job, cluster.observe(case.start)):
            cluster.resume(job.id, block, started[job.id])
            foresight.started(cluster.state.running[job.id])
