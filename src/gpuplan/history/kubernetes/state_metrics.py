"""The job table from the series of kube-state-metrics, and how much of the past it covers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.domain.units import HOUR, MINUTE, Instant, iso
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.history.export import BadRow, Export
from gpuplan.history.jobs import YEAR_2200, job_table
from gpuplan.history.kubernetes.jobs import check_range
from gpuplan.history.kubernetes.rebuilding import attempts_of, end_of, submission_of
from gpuplan.history.kubernetes.sightings import CREATED, OWNER, REQUESTS, STARTED, Pod, Sightings
from gpuplan.history.prometheus import series_in
from gpuplan.history.siting import Siting

SERVING = ("ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")
QUERY = (
    '{__name__=~"kube_job_created|kube_pod_(created|start_time|completion_time|owner|status_phase|'
    'container_resource_requests)"}'
)


class Period(NamedTuple):
    """`scraped` are those of its `steps` at which kube-state-metrics reported."""

    scraped: Collection[Instant]
    steps: int
    step: float


def is_state_metrics(document: Any) -> bool:
    try:
        return any(
            one["metric"].get("__name__", "").startswith(("kube_pod_", "kube_job_"))
            for one in document["data"]["result"]
        )
    except (LookupError, TypeError, AttributeError):
        return False


def reply_export(path: Path, document: Any, settings: Settings) -> Export:
    series = series_in(document, str(path))
    names = {one.labels.get("__name__") for one in series}
    if lacking := [name for name in (REQUESTS, CREATED, STARTED, OWNER) if name not in names]:
        raise InputError(
            f"{path}: has series of kube-state-metrics, but not {', '.join(lacking)}. Save the reply to "
            f"the range query {QUERY}, or use `gpuplan import --prometheus DAYS`."
        )
    times = sorted({time for one in series for time in one.values})
    if times[0] < 0 or times[-1] >= YEAR_2200:
        raise InputError(f"{path}: has times that are not seconds since 1970.")
    step = max(min((later - earlier for earlier, later in pairwise(times)), default=MINUTE), 0.001)
    sightings = Sightings()
    sightings.add(series)
    return rebuilt_export(sightings, Period(times, round((times[-1] - times[0]) / step) + 1, step), settings)


def rebuilt_export(sightings: Sightings, period: Period, settings: Settings) -> Export:
    until, siting = max(period.scraped), Siting(settings, "kubernetes")
    left_out, bad_rows = Counter[str](), list[BadRow]()
    ran, waiting, used = list[Attempt](), list[Submission](), list[Pod]()
    for (*_, created), pods in _by_job(sightings, left_out).items():
        job = submission_of(pods, created, settings)
        attempts = attempts_of(job, pods, siting, until)
        try:
            check_range(job, attempts)
        except ValueError as error:
            bad_rows.append(BadRow(f"job {job.id}", str(error)))
            continue
        if not attempts and all(end_of(pod, until) <= until for pod in pods):
            left_out["pods deleted before they ran"] += len(pods)
            continue
        ran += attempts
        waiting += [] if attempts else [job]
        used += pods
    return Export(
        "jobs",
        "jobs rebuilt from kube-state-metrics",
        job_table(ran, waiting, until).sort_values("submitted", kind="stable", ignore_index=True),
        understood=_coverage(sightings.gpu_pods(), used, period),
        left_out=left_out,
        bad_rows=tuple(bad_rows),
        is_estimate=True,
    )


def _by_job(sightings: Sightings, left_out: Counter[str]) -> dict[tuple[str, str, Instant | None], list[Pod]]:
    jobs = defaultdict[tuple[str, str, Instant | None], list[Pod]](list)
    for pod in sightings.gpu_pods():
        if pod.owner_kind in SERVING:
            left_out["pods that serve"] += 1
        elif CREATED not in pod.times:
            left_out[f"pods with no {CREATED}"] += 1
        elif pod.owner_kind == "Job":
            jobs[pod.namespace, pod.owner, sightings.job_created(pod)].append(pod)
        else:
            jobs[pod.namespace, f"pod/{pod.name}", pod.created].append(pod)
    return jobs


def _coverage(pods: Sequence[Pod], used: Sequence[Pod], period: Period) -> tuple[str, ...]:
    since, until = min(period.scraped), max(period.scraped)

    def gpu_hours(pods: Sequence[Pod]) -> float:
        spans = ((pod.gpus, max(pod.started, since), end_of(pod, until)) for pod in pods if pod.started)
        return sum(gpus * max(min(end, until) - start, 0) for gpus, start, end in spans) / HOUR

    ended = [pod for pod in used if pod.started and end_of(pod, until) <= until]
    return (
        f"{len(period.scraped) / period.steps:.0%} of the period has data, "
        f"the first at {iso(since)} and the last at {iso(until)}.",
        f"{len(used):,} of {len(pods):,} pods with GPUs became jobs, "
        f"with {gpu_hours(used):,.1f} of their {gpu_hours(pods):,.1f} GPU-hours in the period.",
        f"{sum(not pod.completed for pod in ended):,} of those pods' {len(ended):,} ends are estimated, "
        f"from when the pod was last seen, in steps of {period.step:g} s.",
    )
