"""A replay: a policy driven over a case on a simulated clock.

The policy knows only what it would have known live. It learns of a job when that is submitted, of its run
time when it ends, and of a demand sample one step after the sample's time. Services begin at their peak, and
the models are retrained every day. Every policy keeps to the same swap caps, and no baseline gives a job more
GPUs than it asked for. Two replays of one case give the same allocations.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import samples
from gpuplan.ingest.jobs import job_specs, to_instants
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.placement import block_for
from gpuplan.model.snapshot import Snapshot, StartJob, StopJob
from gpuplan.model.units import Instant
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.scheduler.cycle import cycle, next_wake, propose
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.state import Decision, Policy, Proposal, SchedulerState, StartEstimate
from gpuplan.simulation.case import Case
from gpuplan.simulation.cluster import SimulatedCluster
from gpuplan.simulation.forecasters import ReplayForecaster
from gpuplan.simulation.metrics import Trace
from gpuplan.simulation.user_rules import UserLimits


class WithMilp:
    """The cycle as it runs live, taking up in each step what the MILP solved ahead of it.

    The solver is bounded by its work alone, so a replay is repeatable. `proposals` has every answer.
    """

    def __init__(self) -> None:
        self.proposals: list[Proposal] = []

    def solve_ahead(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        parameters: SchedulerParameters,
    ) -> None:
        step_start = snapshot.time + settings.solve_lead_seconds
        self.proposals.append(
            propose(settings, snapshot, forecasts, state, step_start, always=False, parameters=parameters)
        )

    def __call__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        forecasts: Forecasts,
        state: SchedulerState,
        *,
        parameters: SchedulerParameters,
    ) -> Decision:
        proposal = self.proposals[-1] if self.proposals else None
        return cycle(settings, snapshot, forecasts, state, proposal, parameters=parameters)


def simulate(
    case: Case,
    policy: Policy,
    forecaster: ReplayForecaster,
    on_progress: Callable[[float], None] = lambda _: None,
) -> Trace:
    """Call the policy at every step of the case, and at each event that would wake the live controller.

    `on_progress` is told the share of the case that is done.
    """
    settings, arrivals, jobs = case.settings, case.arrivals, list(job_specs(case.arrivals))
    limits = UserLimits(settings.replay) if settings.replay.limits else None
    cluster = SimulatedCluster(settings, outages=case.outages, limits=limits)
    cluster.report_demand(samples(case.demand))
    for job, seconds, outcome in zip(jobs, arrivals["run_seconds"], arrivals["outcome"], strict=True):
        cluster.submit(job, seconds, outcome)

    if case.carried:
        _resume_running(case, cluster, forecaster)
    already_waiting = [job for job in jobs if job.id in case.carried and job.id not in cluster.state.running]

    state, now, event, ended_seen = SchedulerState(), case.start, case.start, 0
    solve_at, is_requeued = math.inf, False
    if isinstance(policy, WithMilp):
        solve_at = settings.step_start(now + settings.solve_lead_seconds) + settings.step_seconds
        solve_at -= settings.solve_lead_seconds
    first_forecasts: dict[str, tuple[float, float]] = {}
    start_estimates: dict[str, StartEstimate] = {}
    stops: list[tuple[Instant, StopJob]] = []
    followed: set[Instant | None] = set()
    while now < case.end:
        snapshot = cluster.observe(now)
        forecasts = forecaster.forecasts(snapshot, cluster.state.ended[ended_seen:])
        ended_seen = len(cluster.state.ended)
        for job in snapshot.waiting if forecasts.run_times else ():
            if job.id not in first_forecasts:
                curve = forecasts.run_times[job.id]
                first_forecasts[job.id] = curve.quantile(0.5), curve.quantile(0.9)
        if isinstance(policy, WithMilp) and now == solve_at:
            policy.solve_ahead(settings, snapshot, forecasts, state, case.parameters)
            solve_at += settings.step_seconds
            if now < event:
                now = min(event, solve_at)
                continue
        decision = policy(settings, snapshot, forecasts, state, parameters=case.parameters)
        cluster.apply(decision.actions)
        for action in decision.actions:
            if isinstance(action, StartJob):
                forecaster.started(cluster.state.running[action.job_id])
        is_new_step, state = decision.state.step_start != state.step_start, decision.state
        if is_new_step:
            start_estimates = {**state.start_estimates, **start_estimates}
        next_step = settings.step_start(now) + settings.step_seconds
        event = min(cluster.next_event(), next_wake(snapshot, state), next_step)
        stopped = [(now, action) for action in decision.actions if isinstance(action, StopJob)]
        stops += stopped
        followed.add(state.followed)
        # A stopped job returns to the queue at once, which wakes the live loop too.
        is_requeued = not is_requeued and bool(stopped)
        event = now if is_requeued else event
        now = min(event, solve_at)
        on_progress(min((now - case.start) / (case.end - case.start), 1))

    final = cluster.state
    running = [replace(attempt, ended=final.ends[job_id]) for job_id, attempt in final.running.items()]
    queued = {key: job.run_seconds for key, job in final.unfinished.items() if key not in final.running}
    return Trace(
        settings,
        case.start,
        case.end,
        [job for job in jobs if job.id not in case.carried],
        [*final.ended, *running],
        final.holdings,
        final.demand,
        first_forecasts,
        start_estimates,
        queued,
        case.outages,
        already_waiting,
        [each for each in policy.proposals if each.time in followed] if isinstance(policy, WithMilp) else [],
        stops,
    )


def _resume_running(case: Case, cluster: SimulatedCluster, forecaster: ReplayForecaster) -> None:
    """A history names no nodes, so the largest jobs are placed first. Any that finds no room queues again."""
    snapshot = cluster.observe(case.start)
    forecaster.forecasts(snapshot, ())
    started = dict(zip(case.arrivals["id"], to_instants(case.arrivals["started"]), strict=True))
    running = [job for job in snapshot.waiting if job.id in case.carried and started[job.id] <= case.start]
    rules = eligibility_of(case.settings, snapshot.nodes)
    for job in sorted(running, key=lambda job: -job.gpus):
        if block := block_for(job, rules, cluster.observe(case.start).free_gpus()):
            cluster.start(job.id, block, started[job.id])
            forecaster.started(cluster.state.running[job.id])
