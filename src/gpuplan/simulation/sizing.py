"""A size sweep: a case replayed on other clusters, with each trial held to the targets.

Jobs that still wait when the replay ends are charged the wait still to come. Ending their waits there would
flatter a small cluster.
"""

import heapq
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, product

import numpy as np

from gpuplan.config.documents import validate
from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import job_specs
from gpuplan.model.eligibility import requirements_of
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import GpusByNode, JobSpec
from gpuplan.model.placement import block_for, could_ever_start
from gpuplan.model.units import HOUR, Instant
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.simulation.case import Case
from gpuplan.simulation.metrics import Trace, replay_metrics
from gpuplan.simulation.replay import POLICIES, simulate

GPU_HOURS = "GPU-hours"
ROUNDING = 1e-9
DEFAULT_SCALES = (0.5, 0.65, 0.8, 1, 1.25, 1.5, 2)
MOST_REPLAYS = 500
_COUNTS = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")

PLANNER, BASELINE = "fast", "first-fit"
TITLES = {PLANNER: "gpuplan", BASELINE: "First fit, peak reserved"}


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
        changes = {
            "nodes": [group.model_copy(update={"count": self.nodes[group.name]}) for group in settings.nodes],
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
    """What one trial measured.

    The waits include those still to come for the jobs `waiting_at_end`, unless they are `stranded`.
    """

    mean_wait_hours: float
    p99_wait_hours: float
    unmet_demand: Mapping[str, float]
    utilization: float
    waiting_at_end: int
    stranded: int

    @property
    def worst_unmet(self) -> float:
        return max(self.unmet_demand.values(), default=0.0)


@dataclass(frozen=True, slots=True)
class SizingTrial:
    """One option, its cost, and the targets that it missed.

    Nothing is `measured` on a cluster that cannot hold a job or a service. `misses` then says which.
    """

    policy: str
    nodes: Mapping[str, int]
    served: float | None
    gpus: int
    cost: float
    measured: TrialMetrics | None = None
    misses: tuple[str, ...] = ()

    def contains(self, other: "SizingTrial") -> bool:
        return all(count >= other.nodes[group] for group, count in self.nodes.items())


@dataclass(frozen=True, slots=True)
class SizingResult:
    """All the trials of a sweep."""

    start: Instant
    end: Instant
    cost_unit: str
    targets: SizingTargets
    trials: Sequence[SizingTrial]
    notes: Sequence[str] = ()

    def of(self, policy: str) -> list[SizingTrial]:
        """Cheapest first, and on one cluster the highest aim first."""
        own = (trial for trial in self.trials if trial.policy == policy)
        return sorted(own, key=lambda trial: (trial.cost, trial.gpus, -(trial.served or 0)))

    def smallest(self, policy: str) -> SizingTrial | None:
        return next((trial for trial in self.of(policy) if not trial.misses), None)


def sweep_options(
    settings: Settings, nodes: Sequence[str] = (), served: str | None = None
) -> list[SizingOption]:
    """From the text of `--nodes` and `--served`. The baseline reserves the peak, so it has no aim to vary."""
    if served is not None and not settings.services:
        raise InputError("--served: there is no service to apply it to. Leave it out.")
    aims = [None] if served is None else sorted({_parse_share("--served", aim) for aim in served.split(",")})
    clusters = _named_clusters(settings, nodes) if nodes else _scaled_clusters(settings)
    _require_few(len(clusters) * (len(aims) + 1))
    planned = [SizingOption(PLANNER, cluster, aim) for cluster in clusters for aim in aims]
    return planned + [SizingOption(BASELINE, cluster) for cluster in clusters]


def unmet_limits(settings: Settings, unmet: str | None = None) -> dict[str, float]:
    """By service, from the text of `--unmet`. They follow `served` as configured, never as it is swept."""
    given = None if unmet is None else _parse_share("--unmet", unmet)
    return {s.name: round(1 - s.served, 12) if given is None else given for s in settings.services}


def _parse_share(flag: str, text: str) -> float:
    """The sign is required, as a bare 0.5 could mean a half or half a percent."""
    with suppress(ValueError):
        if text.strip().endswith("%") and 0 <= (percent := float(text.strip()[:-1])) <= 100:
            return round(percent / 100, 12)
    raise InputError(f"{flag}: '{text}' is not a percentage. Give 0% to 100%, with the % sign.")


def _scaled_clusters(settings: Settings) -> list[dict[str, int]]:
    """Rounded away from today's size, so that a cluster of one or two nodes has neighbours too."""
    scaled = (
        tuple((g.name, max(1, (math.floor if x < 1 else math.ceil)(g.count * x))) for g in settings.nodes)
        for x in DEFAULT_SCALES
    )
    return [dict(cluster) for cluster in dict.fromkeys(scaled)]


def _named_clusters(settings: Settings, nodes: Sequence[str]) -> list[dict[str, int]]:
    today = {group.name: group.count for group in settings.nodes}
    given: dict[str, set[int]] = {}
    for text in nodes:
        group, _, counts = text.rpartition("=")
        group = group or (settings.nodes[0].name if len(today) == 1 else "")
        if group not in today:
            raise InputError(
                f"--nodes: '{text}' names no node group. Write it like {settings.nodes[0].name}=4,6,8, "
                f"with one of {', '.join(today)}."
            )
        given.setdefault(group, set()).update(*map(_parse_counts, counts.split(",")))
    choices = [sorted(given.get(group, [count])) for group, count in today.items()]
    _require_few(2 * math.prod(map(len, choices)))
    return [dict(zip(today, cluster, strict=True)) for cluster in product(*choices)]


def _parse_counts(text: str) -> range:
    found = _COUNTS.fullmatch(text.strip())
    counts = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not counts or 0 in counts:
        raise InputError(f"--nodes: '{text}' is not a count of 1 to 9999 nodes. Write it like 4,6,8 or 4-8.")
    return counts


def _require_few(replays: int) -> None:
    if replays > MOST_REPLAYS:
        raise InputError(
            f"that is over {MOST_REPLAYS} replays. Give --nodes and --served a few values, then narrow down."
        )


def run_trial(case: Case, targets: SizingTargets, option: SizingOption) -> SizingTrial:
    groups, priced = case.settings.nodes, _cost_unit(case.settings) != GPU_HOURS
    gpus = [group.gpus * option.nodes[group.name] for group in groups]
    prices = [case.settings.pool(group.pool).price if priced else 1 for group in groups]
    shares = list(map(NodePools(case.settings, None).share, (group.pool for group in groups)))
    cost = float(np.dot(gpus, np.array(prices) * shares)) * (case.end - case.start) / HOUR
    trial = SizingTrial(option.policy, option.nodes, option.served, sum(gpus), cost)
    try:
        resized = replace(case, settings=option.applied_to(case.settings))
    except InputError as error:
        return replace(trial, misses=(str(error).partition(";")[0],))
    if misfits := _too_big(job_specs(case.arrivals), resized.settings):
        return replace(trial, misses=(f"too small for {_some_jobs(misfits)}",))
    named = POLICIES[option.policy]
    trace = simulate(resized, named.policy(resized), named.forecaster(resized))
    measured, stranded = _measure(case, trace)
    no_room = [f"no room beside the services for {_some_jobs(stranded)}"] if stranded else []
    return replace(trial, measured=measured, misses=(*no_room, *_missed(measured, targets)))


def summarize(case: Case, targets: SizingTargets, trials: Sequence[SizingTrial]) -> SizingResult:
    pools, notes = case.settings.cluster_pools(), list(case.notes)
    if 0 < len(unpriced := [pool.name for pool in pools if pool.price is None]) < len(pools):
        notes.append(f"Cost is in GPU-hours, as these pools have no price: {', '.join(unpriced)}.")
    return SizingResult(case.start, case.end, _cost_unit(case.settings), targets, trials, notes)


def _cost_unit(settings: Settings) -> str:
    """Money only if every pool has a price, or the others would look free."""
    priced = all(pool.price is not None for pool in settings.cluster_pools())
    return settings.currency if priced else GPU_HOURS


def _measure(case: Case, trace: Trace) -> tuple[TrialMetrics, list[JobSpec]]:
    starts = {a.job.id: a.started for a in trace.attempts if a.outcome != "preempted"}
    jobs = list(job_specs(case.arrivals))
    waiting = [job for job in jobs if job.id not in starts]
    starts |= _late_starts(trace, waiting, trace.queued_seconds)
    saved = trace.saved_by_job()
    waits = np.array([starts.get(j.id, trace.end) - j.submitted - saved[j.id] for j in trace.jobs]) / HOUR
    stranded, found = [job for job in waiting if job.id not in starts], replay_metrics(trace)
    measured = TrialMetrics(
        mean_wait_hours=float(waits.mean()),
        p99_wait_hours=float(np.quantile(waits, 0.99, method="inverted_cdf")),
        unmet_demand={name: service.unmet_demand for name, service in found.services.items()},
        utilization=found.utilization,
        waiting_at_end=len(waiting),
        stranded=len(stranded),
    )
    return measured, stranded


def _missed(measured: TrialMetrics, targets: SizingTargets) -> Iterator[str]:
    if targets.mean_wait_hours is not None and measured.mean_wait_hours > targets.mean_wait_hours:
        yield "mean wait"
    if targets.p99_wait_hours is not None and measured.p99_wait_hours > targets.p99_wait_hours:
        yield "P99 wait"
    for service, most in targets.unmet_demand.items():
        if measured.unmet_demand[service] > most + ROUNDING:
            yield f"unmet demand of {service}"


def _some_jobs(jobs: Sequence[JobSpec]) -> str:
    largest = max(jobs, key=lambda job: job.gpus)
    return f"job {largest.id} ({largest.gpus} GPUs)" + (f" and {len(jobs) - 1:,} more" if jobs[1:] else "")


def _too_big(jobs: Iterable[JobSpec], settings: Settings) -> list[JobSpec]:
    """The jobs that would not fit even if the cluster were empty."""
    rules = eligibility_of(settings, settings.cluster_nodes())
    return [job for queue in _by_shape(jobs) if not could_ever_start(queue[0], rules) for job in queue]


def _late_starts(
    trace: Trace, waiting: Iterable[JobSpec], run_seconds: Mapping[str, float]
) -> dict[str, Instant]:
    """When first fit would start them, if no more came and the services kept what they hold at the end.

    A job that never finds room is left out.
    """
    nodes = trace.settings.cluster_nodes()
    rules, room = eligibility_of(trace.settings, nodes), {node.name: node.gpus for node in nodes}
    ends: list[tuple[Instant, int, GpusByNode]] = []
    tie_break = count()

    def take(block: GpusByNode, sign: int = 1) -> None:
        room.update({node: room[node] - sign * gpus for node, gpus in block.items()})

    def run(block: GpusByNode, until: Instant) -> None:
        take(block)
        heapq.heappush(ends, (until, next(tie_break), block))

    for holdings in trace.holdings.values():
        take(holdings[-1].nodes)
    for attempt in trace.attempts:
        if attempt.ended and attempt.ended >= trace.end:
            run(attempt.nodes, attempt.ended)

    now, starts, queues = trace.end, {}, _by_shape(waiting)
    while queues := sorted(filter(None, queues), key=lambda queue: queue[0].submitted):
        for queue in queues:
            if block := block_for(queue[0], rules, room):
                job = queue.popleft()
                starts[job.id] = now
                run(block, now + run_seconds[job.id])
                break
        else:
            if not ends:
                break
            now, _, freed = heapq.heappop(ends)
            take(freed, sign=-1)
    return starts


def _by_shape(jobs: Iterable[JobSpec]) -> list[deque[JobSpec]]:
    """Where the first job of a shape does not fit, none does."""
    queues: dict[object, deque[JobSpec]] = {}
    for job in jobs:
        queues.setdefault((job.gpus, job.gpus_per_node, requirements_of(job)), deque()).append(job)
    return list(queues.values())
