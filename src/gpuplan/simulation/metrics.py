"""The trace of a replay, and the metrics by which it is judged."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.cluster import Outage
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.problem import acceleration
from gpuplan.model.services import Coverage, DemandSample, Holding, coverage
from gpuplan.model.snapshot import StopJob
from gpuplan.model.units import HOUR, MINUTE, Floats, Instant
from gpuplan.scheduler.state import Proposal, StartEstimate

OUTAGE_WINDOW = 5 * MINUTE


@dataclass(frozen=True, slots=True)
class Trace:
    """Everything that happened in one replay.

    Every attempt has its true end, even past `end`. `forecasts` and `start_estimates` are each job's first.

    `jobs` are those submitted from `start` on. `attempts` also has those of jobs that were carried over.
    `queued_seconds` is the run time still ahead of each job that is in the queue at `end`.
    `already_waiting` are the carried jobs that are in the queue at `start`. `followed` are the MILP's
    proposals that were committed, and `stops` has each stop with its time.
    """

    settings: Settings
    start: Instant
    end: Instant
    jobs: Sequence[JobSpec]
    attempts: Sequence[Attempt]
    holdings: Mapping[str, Sequence[Holding]]
    demand: Mapping[str, Sequence[DemandSample]]
    forecasts: Mapping[str, tuple[float, float]]
    start_estimates: Mapping[str, StartEstimate]
    queued_seconds: Mapping[str, float]
    outages: Sequence[Outage] = ()
    already_waiting: Sequence[JobSpec] = ()
    followed: Sequence[Proposal] = ()
    stops: Sequence[tuple[Instant, StopJob]] = ()

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.settings.cluster_nodes())

    def gpu_seconds(self, attempt: Attempt) -> float:
        """What an attempt used within the replay."""
        return attempt.gpus * (min(attempt.ended or self.end, self.end) - max(attempt.started, self.start))

    def saved_seconds(self, attempt: Attempt) -> float:
        """How much of a stopped attempt's run a checkpoint kept."""
        ran = (attempt.ended or self.end) - attempt.started
        return ran - self.settings.seconds_lost(attempt.job, ran)

    def useful_gpu_seconds(self, attempt: Attempt) -> float:
        """What an attempt used within the replay, less what a stop threw away."""
        if attempt.outcome != "preempted":
            return self.gpu_seconds(attempt)
        checkpoint = attempt.started + self.saved_seconds(attempt)
        return attempt.gpus * max(0.0, checkpoint - max(attempt.started, self.start))

    def work_gpu_seconds(self, attempt: Attempt) -> float:
        """What its useful work would have taken on the GPUs that it asked for. Growing adds no work."""
        asked = attempt.job.gpus
        return self.useful_gpu_seconds(attempt) * acceleration(asked, attempt.gpus) * asked / attempt.gpus

    def saved_by_job(self) -> dict[str, float]:
        """The seconds of each job's stopped attempts that checkpoints kept, which are not waiting."""
        saved = dict.fromkeys((job.id for job in self.jobs), 0.0)
        for attempt in self.attempts:
            if attempt.outcome == "preempted" and attempt.job.id in saved:
                saved[attempt.job.id] += self.saved_seconds(attempt)
        return saved

    def coverage(self, service: ServiceSettings) -> Coverage:
        holdings, samples = self.holdings[service.name], self.demand.get(service.name, [])
        return coverage(holdings, samples, service.warmup_minutes * MINUTE, self.start, self.end)


@dataclass(frozen=True, slots=True)
class ServiceOutcome:
    """How well one service was served."""

    unmet_demand: float
    """The GPU time that it wanted and had no warm replica for, as a share of all that it wanted."""
    worst_five_minutes: float
    """The most GPUs that it lacked, averaged over any five minutes, as a share of its `max_gpus`."""
    longest_shortfall_minutes: float
    """The longest unbroken time for which it lacked any GPU."""
    warmup_gpu_hours: float
    """The GPU-hours that it held and could not yet serve from."""


@dataclass(frozen=True, slots=True)
class Waits:
    """How long a group of jobs waited."""

    jobs: int
    mean_hours: float
    max_hours: float


@dataclass(frozen=True, slots=True)
class ReplayMetrics:
    """How one policy did in a replay.

    A wait runs from a job's submission, or its earliest start if that is later, to the start of the attempt
    that was not stopped. Time spent on work that a checkpoint saved is left out. A job that is still queued
    at the period's end counts as starting then.
    """

    unmet_demand: float
    """The GPU time that all services wanted and had no warm replica for, as a share of all that they wanted.
    """
    utilization: float
    """Shown as GPUs busy: jobs' work and served demand, as a share of all GPU time, that of failed nodes
    included.
    """
    batch_gpu_hours: float
    """Shown as Job GPU-h: jobs' work within the period, less what was lost. A job that grew counts for what
    its work would have taken on the GPUs that it asked for.
    """
    priority_weighted_gpu_hours: float
    """The same work, with each job's multiplied by its priority."""
    lost_gpu_hours: float
    """The work of attempts that were stopped, less what a checkpoint saved."""
    stops: int
    """The attempts that the policy or a node's failure cut short."""
    most_stops_of_a_job: int
    """The stops of the job that had most."""
    mean_wait_hours: float
    """The mean wait of the jobs submitted in the period."""
    gpu_weighted_wait_hours: float
    """The mean wait, with each job weighted by its GPUs."""
    median_wait_hours: float
    """The wait that half of the jobs do not exceed."""
    p90_wait_hours: float
    """The wait that 90% of the jobs do not exceed."""
    p99_wait_hours: float
    """The wait that 99% of the jobs do not exceed."""
    max_wait_hours: float
    """The longest wait."""
    weighted_completion_hours: float
    """The mean time from a job's submission to its end, weighted by priority. A running job counts to its
    true end. A queued one runs from the period's end, with the work that no checkpoint has saved.
    """
    never_started: int
    """The jobs that were still queued at the period's end."""
    promises_kept: float | None
    """The share of jobs that started within the first range of start times that gpuplan gave them."""
    services: dict[str, ServiceOutcome]
    """Each service's own figures, by its name."""
    waits_by_gpus: dict[str, Waits]
    """For each job size: the number of `jobs`, and their `mean_hours` and `max_hours` of waiting."""
    waits_by_team: dict[str, Waits]
    """The same for each team."""
    waits_by_priority: dict[str, Waits]
    """The same for each priority."""
    already_waiting: Waits | None = None
    """The same for the jobs that were queued at the period's start. No other figure includes their waits."""


def replay_metrics(trace: Trace) -> ReplayMetrics:
    jobs = job_outcomes(trace)
    waits = jobs["wait_hours"].to_numpy()
    earlier = job_outcomes(replace(trace, jobs=trace.already_waiting))["wait_hours"]
    coverages = {service: trace.coverage(service) for service in trace.settings.services}
    wanted = sum(covered.gpu_seconds(covered.wanted) for covered in coverages.values()) / HOUR
    unmet = sum(covered.gpu_seconds(covered.unmet) for covered in coverages.values()) / HOUR
    done = [(attempt, trace.work_gpu_seconds(attempt)) for attempt in trace.attempts]
    work = sum(seconds for _, seconds in done) / HOUR
    stops = Counter(attempt.job.id for attempt in trace.attempts if attempt.outcome == "preempted")
    return ReplayMetrics(
        unmet_demand=unmet / wanted if wanted else 0.0,
        utilization=(work + wanted - unmet) / (trace.gpus * (trace.end - trace.start) / HOUR),
        batch_gpu_hours=work,
        priority_weighted_gpu_hours=sum(seconds * a.job.priority for a, seconds in done) / HOUR,
        lost_gpu_hours=sum(trace.gpu_seconds(a) - trace.useful_gpu_seconds(a) for a in trace.attempts) / HOUR,
        stops=stops.total(),
        most_stops_of_a_job=max(stops.values(), default=0),
        mean_wait_hours=float(waits.mean()),
        gpu_weighted_wait_hours=float(np.average(waits, weights=jobs["gpus"])),
        median_wait_hours=percentile(waits, 0.5),
        p90_wait_hours=percentile(waits, 0.9),
        p99_wait_hours=percentile(waits, 0.99),
        max_wait_hours=float(waits.max()),
        weighted_completion_hours=float(np.average(jobs["completion_hours"], weights=jobs["priority"])),
        never_started=int((~jobs["started"]).sum()),
        promises_kept=_promises_kept(trace),
        services={s.name: _service_figures(covered, s.max_gpus) for s, covered in coverages.items()},
        waits_by_gpus=_waits_by(jobs, "gpus"),
        waits_by_team=_waits_by(jobs, "team"),
        waits_by_priority=_waits_by(jobs, "priority"),
        already_waiting=_waits(earlier) if len(earlier) else None,
    )


def job_outcomes(trace: Trace) -> pd.DataFrame:
    """A row for each job. It waits until the attempt that is not stopped, but for work that it saved."""
    saved = trace.saved_by_job()
    kept = {attempt.job.id: attempt for attempt in trace.attempts if attempt.outcome != "preempted"}
    rows = []
    for job in trace.jobs:
        attempt = kept.get(job.id)
        wait = max(0.0, (attempt.started if attempt else trace.end) - job.ready - saved[job.id])
        ended = (attempt.ended or trace.end) if attempt else trace.end + trace.queued_seconds[job.id]
        completion = ended - job.submitted
        asked = job.id, job.gpus, job.team, job.priority
        rows.append((*asked, attempt is not None, wait / HOUR, completion / HOUR))
    columns = ["id", "gpus", "team", "priority", "started", "wait_hours", "completion_hours"]
    return pd.DataFrame(rows, columns=columns)


def percentile(waits: "Floats | pd.Series[float]", share: float) -> float:
    """The shortest of the waits that this share of them do not exceed."""
    return float(np.quantile(waits, share, method="inverted_cdf"))


def size_bands(sizes: Iterable[int]) -> dict[str, list[int]]:
    """Job sizes, in a band for each power of two. A band is named after those that it has, such as `5-8`."""
    bands = (list(band) for _, band in groupby(sorted(set(sizes)), lambda size: (size - 1).bit_length()))
    return {f"{band[0]}-{band[-1]}" if band[1:] else str(band[0]): band for band in bands}


def _waits(hours: "pd.Series[float]") -> Waits:
    return Waits(len(hours), hours.mean(), hours.max())


def _waits_by(jobs: pd.DataFrame, column: str) -> dict[str, Waits]:
    return {
        f"{key:g}" if isinstance(key, float) else str(key): _waits(waits)
        for key, waits in jobs.groupby(column)["wait_hours"]
    }


def _promises_kept(trace: Trace) -> float | None:
    """Of the first start ranges whose outcome is known, the share that held."""
    starts = {attempt.job.id: attempt.started for attempt in trace.attempts if attempt.number == 0}
    kept = [
        job_id in starts and estimate.earliest <= starts[job_id] <= estimate.latest
        for job_id, estimate in trace.start_estimates.items()
        if job_id in starts or estimate.latest < trace.end
    ]
    return float(np.mean(kept)) if kept else None


def _service_figures(covered: Coverage, max_gpus: int) -> ServiceOutcome:
    edges, unmet, seconds = covered.edges, covered.unmet, np.diff(covered.edges)
    wanted = covered.gpu_seconds(covered.wanted)
    so_far = np.append(0, np.cumsum(unmet * seconds))
    # The worst window begins or ends at an edge.
    opens = np.concatenate([edges, edges - OUTAGE_WINDOW])
    missed = np.interp(opens + OUTAGE_WINDOW, edges, so_far) - np.interp(opens, edges, so_far)
    short = unmet > 0
    spells = np.bincount(np.cumsum(~short), weights=seconds * short)
    return ServiceOutcome(
        unmet_demand=covered.gpu_seconds(unmet) / wanted if wanted else 0.0,
        worst_five_minutes=float(missed.max()) / OUTAGE_WINDOW / max_gpus,
        longest_shortfall_minutes=float(spells.max()) / MINUTE,
        warmup_gpu_hours=covered.gpu_seconds(covered.held - covered.serving) / HOUR,
    )
