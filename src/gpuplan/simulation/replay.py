"""A replay: a policy driven over a case on a simulated clock, and the policies that it can run by name.

The policy knows only what it would have known live. It learns of a job when that is submitted, of its run
time when it ends, and of a demand sample one step after the sample's time. Services begin at their peak, and
the models are retrained every day. Every policy keeps to the same swap caps, and no baseline gives a job more
GPUs than it asked for. Two replays of one case give the same allocations.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import samples
from gpuplan.ingest.jobs import job_specs, to_instants
from gpuplan.model.errors import InputError
from gpuplan.model.forecasts import Forecasts
from gpuplan.model.placement import block_for
from gpuplan.model.snapshot import Snapshot, StartJob, StopJob
from gpuplan.model.units import Instant
from gpuplan.scheduler import baselines
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.scheduler.cycle import cycle, next_wake, propose
from gpuplan.scheduler.parameters import SchedulerParameters
from gpuplan.scheduler.state import Decision, Policy, Proposal, SchedulerState, StartEstimate
from gpuplan.simulation import forecasters
from gpuplan.simulation.case import Case
from gpuplan.simulation.cluster import SimulatedCluster
from gpuplan.simulation.fidelity import has_real_waits
from gpuplan.simulation.forecasters import ReplayForecaster
from gpuplan.simulation.metrics import Trace
from gpuplan.simulation.priority_mode import PriorityMode
from gpuplan.simulation.user_rules import UserLimits

BASELINES = ("fifo", "first-fit")
GPUPLAN_POLICIES = ("fast", "full", "point", "perfect", "priority")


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


@dataclass(frozen=True, slots=True)
class NamedPolicy:
    """A policy that `--policy` can name, and its forecasts' source. A replay's page shows the description."""

    title: str
    policy: Callable[[Case], Policy]
    forecaster: Callable[[Case], ReplayForecaster]
    description: str = ""

    @property
    def is_gpuplan(self) -> bool:
        return any(self is POLICIES[name] for name in GPUPLAN_POLICIES)

    @property
    def foresees(self) -> bool:
        return self.forecaster is forecasters.Oracle

    @property
    def name_in_text(self) -> str:
        """Its title, as it is written within a sentence. That of a user's own policy stays as it is."""
        if self not in POLICIES.values():
            return self.title
        name, _, variant = self.title.partition(", ")
        return (name if name.isupper() else name.lower()) + (f" ({variant})" if variant else "")

    def replay(self, case: Case) -> Trace:
        return simulate(case, self.policy(case), self.forecaster(case))


def _best_night_window(case: Case) -> Policy:
    earlier = case.demand[to_instants(case.demand["time"]) <= case.start - case.settings.step_seconds]
    windows = {s.name: baselines.best_window(s, earlier, case.parameters) for s in case.settings.services}
    return baselines.night_window(windows)


POLICIES = {
    "fast": NamedPolicy(
        "gpuplan",
        lambda _: cycle,
        forecasters.LearnedForecasts,
        "gpuplan's scheduling cycle, with the heuristic alone.",
    ),
    "full": NamedPolicy(
        "gpuplan, with the MILP",
        lambda _: WithMilp(),
        forecasters.LearnedForecasts,
        "gpuplan as it runs live: the MILP is solved ahead of each step, starting from the heuristic's plan.",
    ),
    "point": NamedPolicy(
        "gpuplan, point forecasts",
        lambda _: cycle,
        forecasters.PointForecasts,
        "gpuplan, taking each median forecast as certain. It shows what ignoring uncertainty costs.",
    ),
    "perfect": NamedPolicy(
        "gpuplan, perfect knowledge",
        lambda _: cycle,
        forecasters.Oracle,
        "gpuplan, knowing every run time and all demand. It shows what uncertainty costs.",
    ),
    "priority": NamedPolicy(
        "gpuplan, priority only",
        lambda _: PriorityMode(),
        forecasters.LearnedForecasts,
        "gpuplan only puts the jobs in order, as with `control: priority`, and backfill starts them. Nothing "
        "is lent, stopped or grown.",
    ),
    "fifo": NamedPolicy(
        "FIFO",
        lambda _: baselines.fifo,
        lambda _: forecasters.NoForecasts(),
        "Jobs start strictly in order of submission, so a blocked job holds up every pool that it may use. "
        "Services keep their peaks.",
    ),
    "first-fit": NamedPolicy(
        "First fit",
        lambda _: baselines.first_fit,
        lambda _: forecasters.NoForecasts(),
        "Jobs start in order of submission, and one that does not fit is skipped. Services keep their peaks.",
    ),
    "backfill": NamedPolicy(
        "Backfill",
        lambda _: baselines.backfill,
        forecasters.LearnedRunTimes,
        "As in Slurm, each pool's first blocked job, by priority and then submission, books nodes. Others "
        "pass it if their time limits cannot delay it, and a job with no limit gets gpuplan's P90 forecast "
        "as one. Services keep their peaks.",
    ),
    "shortest-first": NamedPolicy(
        "Shortest first",
        lambda _: baselines.shortest_first,
        forecasters.LearnedRunTimes,
        "First fit, in order of the GPU time that gpuplan forecasts, divided by priority. Services keep "
        "their peaks.",
    ),
    "night-window": NamedPolicy(
        "Night window",
        _best_night_window,
        forecasters.LearnedRunTimes,
        "First fit. Services shrink for the same hours of every day, and lend to jobs whose P90 forecast "
        "ends in time. The hours are those that would have lent most while covering each hour's P95 demand.",
    ),
    "reactive": NamedPolicy(
        "Reactive autoscaling",
        lambda _: baselines.reactive,
        forecasters.PresentDemand,
        "First fit. Services hold their present demand at 70% utilization, and see it with no delay. They "
        "get GPUs back by killing the youngest jobs, even those that save no checkpoints, which gpuplan "
        "never does.",
    ),
    "reactive-shortest-first": NamedPolicy(
        "Reactive, shortest first",
        lambda _: baselines.reactive_shortest_first,
        forecasters.LearnedRunTimesAndPresentDemand,
        "Reactive autoscaling, with jobs in order of the GPU time that gpuplan forecasts to be left, divided "
        "by priority.",
    ),
    "least-attained-service": NamedPolicy(
        "Least attained service",
        lambda _: baselines.least_attained_service,
        forecasters.PresentDemand,
        "Jobs that have had the least GPU time for their priority go first, in three levels (under 32 "
        "GPU-hours, under 256, and more). They stop checkpointable jobs on later levels that have run for "
        "four hours. Services scale reactively, and lend only to checkpointable jobs.",
    ),
}


def choose(names: Sequence[str], is_slurm: bool = False, with_backfill: bool = False) -> list[str]:
    """The named policies, then the baselines. `all` is every one but `full`, which must be asked for.

    A Slurm site also sees `priority` by default, and that always comes with the backfill that it steers.
    """
    chosen: list[str] = []
    for name in names or (["fast", "priority"] if is_slurm else ["fast"]):
        if name != "all" and name not in POLICIES:
            raise InputError(f"--policy: there is no '{name}'. Choose from {', '.join(POLICIES)} or all.")
        chosen += [other for other in POLICIES if other != "full"] if name == "all" else [name]
    chosen += ["backfill"] if with_backfill or "priority" in chosen else []
    return list(dict.fromkeys([*chosen, *BASELINES]))


def policies_for(case: Case, names: Sequence[str] = ()) -> list[str]:
    """What a replay of the case runs. Under limits or chains, backfill may be nearest to the real waits."""
    return choose(
        names, "slurm" in case.settings.managers, bool(case.settings.replay) and has_real_waits(case)
    )
