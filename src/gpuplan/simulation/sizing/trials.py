"""One trial of a sweep: a case replayed on one cluster under one policy, and held to the targets.

A small cluster cannot pass by leaving work undone. One that cannot hold some job, or some service's
`max_gpus`, is ruled out with no replay. Jobs that still wait when the replay ends are charged the wait still
to come under first fit, so waits can be longer than those of `gpuplan replay`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from gpuplan.config.documents import validate
from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import job_specs
from gpuplan.model.eligibility import ROUNDING
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import JobSpec
from gpuplan.model.placement import could_ever_start
from gpuplan.model.units import HOUR
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.simulation.case import Case
from gpuplan.simulation.metrics import Trace, job_outcomes, percentile, replay_metrics
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.sizing.assumptions import AS_RECORDED, Assumptions
from gpuplan.simulation.sizing.backlog import late_attempts, shape_of, with_unlimited_gpus

GPU_HOURS = "GPU-hours"

PLANNER, BASELINE, CHECKPOINTED = "fast", "first-fit", "fast-checkpointed"
TITLES = {
    PLANNER: "gpuplan",
    BASELINE: "First fit, peak reserved",
    CHECKPOINTED: "gpuplan, all jobs checkpointable",
}


@dataclass(frozen=True, slots=True)
class SizingOption:
    """One cluster and policy to try.

    `nodes` are counts by group. `served`, if given, is what the planner aims at for every service.
    """

    policy: str
    nodes: Mapping[str, int]
    served: float | None = None

    def applied_to(self, settings: Settings) -> Settings:
        aim = {} if self.served is None else {"served": self.served}
        groups = [group.model_copy(update={"count": self.nodes[group.name]}) for group in settings.nodes]
        names = {node.name for group in groups for node in group.nodes()}
        windows = ((w, tuple(node for node in w.nodes if node in names)) for w in settings.maintenance)
        changes = {
            "nodes": groups,
            "maintenance": [
                w.model_copy(update={"nodes": left}) for w, left in windows if left or not w.nodes
            ],
            "services": [service.model_copy(update=aim) for service in settings.services],
        }
        return validate(type(settings), dict(settings) | changes, source="not a valid cluster")


@dataclass(frozen=True, slots=True)
class SizingTargets:
    """The upper limits that a trial must keep. Unmet demand is a share, by service."""

    mean_wait_hours: float | None
    p99_wait_hours: float | None
    unmet_demand: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class TrialMetrics:
    """What one trial measured. Over several periods, each figure but `utilization` is the worst period's."""

    mean_wait_hours: float
    """The mean wait, including the waits still to come when the replay ends."""
    p99_wait_hours: float
    """The 99th percentile of those waits."""
    unmet_demand: Mapping[str, float]
    """The share of its demand that each service left unserved."""
    utilization: float
    """Jobs' work and served demand, as a share of all GPU time."""
    waiting_at_end: int
    """The jobs that were still queued when the replay ended."""
    stranded: int
    """Those that would never start. With any, the targets are missed and the waits are lower bounds."""

    @property
    def worst_unmet(self) -> float:
        return max(self.unmet_demand.values(), default=0.0)


@dataclass(frozen=True, slots=True)
class PeriodOutcome:
    """What was measured in one period, the targets that it missed, and how often a node was down."""

    measured: TrialMetrics | None
    misses: tuple[str, ...]
    failures: int = 0


@dataclass(frozen=True, slots=True)
class SizingTrial:
    """One cluster under one policy, with its cost and the targets that it missed."""

    policy: str
    """`fast` for gpuplan, `first-fit`, or `fast-checkpointed` for gpuplan with every job checkpointable."""
    nodes: Mapping[str, int]
    """The count of nodes in each group."""
    served: float | None
    """The value of `--served` that the planner aimed at, if one was given."""
    gpus: int
    """The cluster's GPUs."""
    cost: float
    """Its GPU-hours in the time replayed, used or not. They are in money if every pool has a price."""
    measured: TrialMetrics | None = None
    """What was measured. It is null if the cluster cannot hold some job or service."""
    misses: tuple[str, ...] = ()
    """The targets that it missed, or why it was ruled out. It is empty if the trial passes."""
    periods: tuple[PeriodOutcome, ...] = ()
    """For each period: what was `measured`, its `misses`, and the count of node `failures`."""

    @property
    def cheapness(self) -> tuple[float, int, float]:
        """Sorts the cheapest first, and on one cluster the highest aim first."""
        return self.cost, self.gpus, -(self.served or 0)

    def contains(self, other: "SizingTrial") -> bool:
        return all(count >= other.nodes[group] for group, count in self.nodes.items())


def unmet_limits(settings: Settings, unmet: str | None = None) -> dict[str, float]:
    """By service, from the text of `--unmet`. They follow `served` as configured, never as it is swept."""
    given = None if unmet is None else parse_share("--unmet", unmet)
    return {s.name: round(1 - s.served, 12) if given is None else given for s in settings.services}


def parse_share(flag: str, text: str) -> float:
    """The sign is required, as a bare 0.5 could mean a half or half a percent."""
    with suppress(ValueError):
        if text.strip().endswith("%") and 0 <= (percent := float(text.strip()[:-1])) <= 100:
            return round(percent / 100, 12)
    raise InputError(f"{flag}: '{text}' is not a percentage. Give 0% to 100%, with the % sign.")


def run_trial(
    case: Case, targets: SizingTargets, option: SizingOption, assumed: Assumptions = AS_RECORDED
) -> SizingTrial:
    """Replay one period, which has already been grown."""
    groups, priced = case.settings.nodes, cost_unit(case.settings) != GPU_HOURS
    gpus = [group.gpus * option.nodes[group.name] for group in groups]
    prices = [case.settings.pool(group.pool).price if priced else 1 for group in groups]
    shares = list(map(NodePools(case.settings, None).share, (group.pool for group in groups)))
    cost = float(np.dot(gpus, np.array(prices) * shares)) * (case.end - case.start) / HOUR
    found = _replay(case, targets, option, assumed)
    return SizingTrial(
        option.policy, option.nodes, option.served, sum(gpus), cost, found.measured, found.misses, (found,)
    )


def over_periods(trials: Sequence[SizingTrial]) -> SizingTrial:
    """One option's trials, one for each period, as a single trial."""
    found = [trial.measured for trial in trials if trial.measured]
    ruled_out = [miss for trial in trials if not trial.measured for miss in trial.misses]
    return replace(
        trials[0],
        cost=sum(trial.cost for trial in trials),
        measured=None if ruled_out else _worst(found),
        misses=tuple(dict.fromkeys([*ruled_out, *(miss for trial in trials for miss in trial.misses)])),
        periods=tuple(period for trial in trials for period in trial.periods),
    )


def limits_alone(periods: Sequence[Case], targets: SizingTargets) -> PeriodOutcome:
    """The worst period's waits with unlimited GPUs, which are due to quotas, user limits and chains."""
    found, never = [], []
    for trace in map(with_unlimited_gpus, periods):
        started = {attempt.job.id for attempt in trace.attempts}
        stranded = [job for job in trace.jobs if job.id not in started]
        late = sum(attempt.started >= trace.end for attempt in trace.attempts)
        found.append(TrialMetrics(*_waits(trace), {}, 0.0, late + len(stranded), len(stranded)))
        never += stranded
    barred = [f"a limit never admits {_some_jobs(never)}"] if never else []
    return PeriodOutcome(worst := _worst(found), (*barred, *_missed(worst, targets)))


def cost_unit(settings: Settings) -> str:
    """Money only if every pool has a price, or the others would look free."""
    priced = all(pool.price is not None for pool in settings.cluster_pools())
    return settings.currency if priced else GPU_HOURS


def _replay(case: Case, targets: SizingTargets, option: SizingOption, assumed: Assumptions) -> PeriodOutcome:
    try:
        case = replace(case, settings=option.applied_to(case.settings))
    except InputError as error:
        return PeriodOutcome(None, (str(error).partition(";")[0],))
    if misfits := _too_big(job_specs(case.arrivals), case.settings):
        return PeriodOutcome(None, (f"too small for {_some_jobs(misfits)}",))
    if assumed.failures:
        nodes = (node.name for node in case.settings.cluster_nodes())
        case = replace(case, outages=assumed.failures.outages(nodes, case.start, case.end))
    if option.policy == CHECKPOINTED and assumed.checkpoints:
        case = assumed.checkpoints.applied_to(case)
    trace = POLICIES[BASELINE if option.policy == BASELINE else PLANNER].replay(case)
    measured, stranded = _measure(case, trace)
    misses = *_why_stranded(case, stranded), *_missed(measured, targets)
    return PeriodOutcome(measured, misses, len(case.outages))


def _measure(case: Case, trace: Trace) -> tuple[TrialMetrics, list[JobSpec]]:
    waiting = [job for job in job_specs(case.arrivals) if job.id in trace.queued_seconds]
    late, found = late_attempts(trace, waiting), replay_metrics(trace)
    started = {attempt.job.id for attempt in late}
    stranded = [job for job in waiting if job.id not in started]
    measured = TrialMetrics(
        *_waits(replace(trace, attempts=[*trace.attempts, *late])),
        unmet_demand={name: service.unmet_demand for name, service in found.services.items()},
        utilization=found.utilization,
        waiting_at_end=len(waiting),
        stranded=len(stranded),
    )
    return measured, stranded


def _waits(trace: Trace) -> tuple[float, float]:
    """The mean and the 99th percentile, in hours."""
    waits = job_outcomes(trace)["wait_hours"].to_numpy()
    return float(waits.mean()), percentile(waits, 0.99)


def _worst(found: Sequence[TrialMetrics]) -> TrialMetrics:
    """Utilization has no worst, so it is the mean."""
    return TrialMetrics(
        mean_wait_hours=max(each.mean_wait_hours for each in found),
        p99_wait_hours=max(each.p99_wait_hours for each in found),
        unmet_demand={name: max(each.unmet_demand[name] for each in found) for name in found[0].unmet_demand},
        utilization=float(np.mean([each.utilization for each in found])),
        waiting_at_end=max(each.waiting_at_end for each in found),
        stranded=max(each.stranded for each in found),
    )


def _why_stranded(case: Case, stranded: Sequence[JobSpec]) -> Iterator[str]:
    if not stranded:
        return
    admitted = {attempt.job.id for attempt in with_unlimited_gpus(case).attempts}
    if barred := [job for job in stranded if job.id not in admitted]:
        yield f"a limit never admits {_some_jobs(barred)}"
    if crowded := [job for job in stranded if job.id in admitted]:
        yield f"no room beside the services for {_some_jobs(crowded)}"


def _missed(measured: TrialMetrics, targets: SizingTargets) -> Iterator[str]:
    if targets.mean_wait_hours is not None and measured.mean_wait_hours > targets.mean_wait_hours:
        yield "mean wait"
    if targets.p99_wait_hours is not None and measured.p99_wait_hours > targets.p99_wait_hours:
        yield "P99 wait"
    for service, most in targets.unmet_demand.items():
        if measured.unmet_demand.get(service, 0) > most + ROUNDING:
            yield f"unmet demand of {service}"


def _some_jobs(jobs: Sequence[JobSpec]) -> str:
    largest = max(jobs, key=lambda job: job.gpus)
    return f"job {largest.id} ({largest.gpus} GPUs)" + (f" and {len(jobs) - 1:,} more" if jobs[1:] else "")


def _too_big(jobs: Iterable[JobSpec], settings: Settings) -> list[JobSpec]:
    """The jobs that would not fit even if the cluster were empty."""
    rules, jobs = eligibility_of(settings, settings.cluster_nodes()), list(jobs)
    shapes = {shape_of(job): job for job in jobs}
    fits = {shape: could_ever_start(job, rules) for shape, job in shapes.items()}
    return [job for job in jobs if not fits[shape_of(job)]]
