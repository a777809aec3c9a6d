"""Rebuilding past Kubernetes jobs from what kube-state-metrics (version 2) says about their pods.

The pods of one Job become one job, as large as the most GPUs that they held together. Pods of a ReplicaSet,
StatefulSet, DaemonSet or ReplicationController are taken to serve, and any other pod is a job of its own.

A pod that vanished ended when it was last seen, and counts as cancelled. One that lived between two scrapes
is missed. Labels and annotations are not read, so a rebuilt job has no queue, kind or time limit, and it
never replaces a stored job that has ended. Without `kube_job_created`, a job counts as submitted with its
first pod. That hides its wait, and stores it a second time if gpuplan also recorded it.

This is tested with synthetic series in a real Prometheus, and not with a running kube-state-metrics.

GPUs that pods claim through dynamic resource allocation do not show in these metrics, so those jobs are
missed. A MIG slice is recognised only if its resource names a profile, or its machine is listed under that
unit.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.ingest.coverage import joined
from gpuplan.ingest.description import described
from gpuplan.ingest.export import BadRow, Export
from gpuplan.ingest.jobs import YEAR_2200, job_table
from gpuplan.integrations.kubernetes.devices import gpu_resources, plain_resource
from gpuplan.integrations.kubernetes.kubectl_export import check_range
from gpuplan.integrations.prometheus.replies import MetricSeries, series_in
from gpuplan.model.errors import InputError
from gpuplan.model.gpu_units import WHOLE, GpuUnit, unit_in
from gpuplan.model.jobs import Attempt, HeldSpan, JobSpec, Outcome
from gpuplan.model.units import HOUR, MINUTE, Instant, iso

REQUESTS = "kube_pod_container_resource_requests"
CREATED = "kube_pod_created"
STARTED = "kube_pod_start_time"
COMPLETED = "kube_pod_completion_time"
OWNER = "kube_pod_owner"
PHASE = "kube_pod_status_phase"
JOB_CREATED = "kube_job_created"
FINAL_PHASES = ("Succeeded", "Failed")

LONGEST_SILENCE = 15 * MINUTE

SERVING = ("ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController")
QUERY = (
    '{__name__=~"kube_job_created|kube_pod_(created|start_time|completion_time|owner|status_phase|'
    'container_resource_requests)"}'
)


@dataclass(slots=True)
class Pod:
    """What the metrics say about one pod.

    `phase` is set once it is final. Until then, a time of completion may be a crashed container's.
    """

    namespace: str
    name: str
    requests: dict[tuple[str, str], float] = field(default_factory=dict)  # By resource and container.
    times: dict[str, Instant] = field(default_factory=dict)
    node: str = ""
    owner_kind: str = ""
    owner: str = ""
    phase: str = ""
    last_seen: Instant = 0.0

    @property
    def gpus(self) -> int:
        return round(sum(self.requests.values()))

    @property
    def unit(self) -> GpuUnit:
        return unit_in(max(self.requests, key=self.requests.__getitem__)[0]) if self.requests else WHOLE

    @property
    def created(self) -> Instant:
        return self.times[CREATED]

    @property
    def started(self) -> Instant | None:
        return self.times.get(STARTED)

    @property
    def completed(self) -> Instant | None:
        return self.times.get(COMPLETED) if self.phase else None


class PodMetrics:
    """Collects series by pod. They may come in any order, in pieces, and from several exporters."""

    def __init__(self) -> None:
        self._pods: dict[tuple[str, ...], Pod] = {}
        self._jobs = defaultdict[tuple[str, str], set[Instant]](set)

    def add(self, many: Iterable[MetricSeries]) -> None:
        for series in many:
            # Where the scrape has labels of the same names, those are the exporter's own.
            namespace, pod = (
                series.labels.get(f"exported_{label}") or series.labels.get(label, "")
                for label in ("namespace", "pod")
            )
            if series.labels.get("__name__") == JOB_CREATED:
                self._jobs[namespace, series.labels.get("job_name", "")].update(series.values.values())
            elif pod:
                key = namespace, pod, series.labels.get("uid", "")
                _record(self._pods.setdefault(key, Pod(namespace, pod)), series)

    def keep_gpus(self, settings: Settings) -> None:
        """Forget the requests for any other resource."""
        is_gpu = re.compile(gpu_resource_pattern(settings)).fullmatch
        for pod in self._pods.values():
            pod.requests = {key: amount for key, amount in pod.requests.items() if is_gpu(key[0])}

    def gpu_pods(self) -> list[Pod]:
        return [pod for pod in self._pods.values() if pod.gpus > 0]

    def job_created(self, pod: Pod) -> Instant | None:
        """A Job's name may be used again, so the pod's is the last one before it."""
        return max((at for at in self._jobs[pod.namespace, pod.owner] if at <= pod.created), default=None)


class ScrapedPeriod(NamedTuple):
    """A period of `steps` steps. `scraped` are the times at which kube-state-metrics reported."""

    scraped: Collection[Instant]
    steps: int
    step: float

    def spans(self) -> list[tuple[Instant, Instant]]:
        """The times without a gap in the data. A few missed scrapes make none."""
        spans = joined([(time, time) for time in self.scraped], max(2 * self.step, LONGEST_SILENCE))
        return [(since, until) for since, until in spans.to_numpy().tolist() if since < until]


def gpu_resource_pattern(settings: Settings) -> str:
    """What the label `resource` matches for GPUs and their slices. It has `_` for each other sign."""
    plain = dict.fromkeys(re.sub(r"\W", "_", plain_resource(name)) for name in gpu_resources(settings))
    slices = (f"{name.removesuffix('gpu')}mig_.+" for name in plain if name.endswith("_gpu"))
    return "|".join([*(f"{name}(_shared)?" for name in plain), *slices])


def is_state_metrics(document: Any) -> bool:
    try:
        names = (one["metric"].get("__name__", "") for one in document["data"]["result"])
        return any(name.startswith(("kube_pod_", "kube_job_")) for name in names)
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
    metrics = PodMetrics()
    metrics.add(series)
    period = ScrapedPeriod(times, round((times[-1] - times[0]) / step) + 1, step)
    return rebuilt_export(metrics, period, settings)


def rebuilt_export(metrics: PodMetrics, period: ScrapedPeriod, settings: Settings) -> Export:
    """The job table of these pods, with notes on how much of the period it covers."""
    until, node_pools = max(period.scraped), NodePools(settings, "kubernetes")
    left_out, bad_rows = Counter[str](), list[BadRow]()
    metrics.keep_gpus(settings)
    ran, waiting, used = list[Attempt](), list[JobSpec](), list[Pod]()
    for (*_, created), pods in _by_job(metrics, left_out).items():
        job = _job_spec_of(pods, created, settings)
        attempts = _attempts_of(job, pods, node_pools, until)
        try:
            check_range(job, attempts)
        except ValueError as error:
            bad_rows.append(BadRow(f"job {job.id}", str(error)))
            continue
        if not attempts and all(_end_of(pod, until) <= until for pod in pods):
            left_out["pods deleted before they ran"] += len(pods)
            continue
        ran += attempts
        waiting += [] if attempts else [job]
        used += pods
    return Export(
        "jobs",
        "jobs rebuilt from kube-state-metrics",
        job_table(ran, waiting, until).sort_values("submitted", kind="stable", ignore_index=True),
        understood=_coverage(metrics.gpu_pods(), used, period),
        left_out=left_out,
        bad_rows=tuple(bad_rows),
        is_estimate=True,
        covered=period.spans(),
    )


def _by_job(metrics: PodMetrics, left_out: Counter[str]) -> dict[tuple[str, str, Instant | None], list[Pod]]:
    jobs = defaultdict[tuple[str, str, Instant | None], list[Pod]](list)
    for pod in metrics.gpu_pods():
        if pod.owner_kind in SERVING:
            left_out["pods that serve"] += 1
        elif CREATED not in pod.times:
            left_out[f"pods with no {CREATED}"] += 1
        elif pod.owner_kind == "Job":
            jobs[pod.namespace, pod.owner, metrics.job_created(pod)].append(pod)
        else:
            jobs[pod.namespace, f"pod/{pod.name}", pod.created].append(pod)
    return jobs


def _record(pod: Pod, series: MetricSeries) -> None:
    label, latest = series.labels.get, max(series.values)
    metric, value = label("__name__", ""), series.values[latest]
    if metric == REQUESTS and "_" in label("resource", ""):  # An extended resource has a domain.
        pod.requests[label("resource", ""), label("container", "")] = value
        pod.node = label("node") or pod.node
        pod.last_seen = max(pod.last_seen, latest)
    elif metric in (CREATED, STARTED, COMPLETED):
        pod.times[metric] = max(value, pod.times.get(metric, 0))
    elif metric == OWNER and label("owner_is_controller") == "true":
        pod.owner_kind, pod.owner = label("owner_kind", ""), label("owner_name", "")
    elif metric == PHASE and label("phase") in FINAL_PHASES and value == 1:
        pod.phase = label("phase", "")


def _job_spec_of(pods: Sequence[Pod], created: Instant | None, settings: Settings) -> JobSpec:
    """`pods` are those of one Job, which was `created` then if that is known, or else one lone pod."""
    first = min(pods, key=lambda pod: pod.created)
    name = first.owner if first.owner_kind == "Job" else f"pod/{first.name}"
    plain = JobSpec(
        id=f"{first.namespace}/{name}",
        submitted=created or first.created,
        gpus=sum(pod.gpus for pod in pods),
        gpus_per_node=first.gpus,
        description={"user": first.namespace, "name": first.owner or first.name},
        manager="kubernetes",
    )
    return described(plain, first.namespace, "", settings)[0]


def _end_of(pod: Pod, until: Instant) -> Instant:
    """Infinite if it was still running at `until`. A pod that vanished ended when it was last seen."""
    if pod.completed:
        return max(pod.completed, pod.started or 0)
    return math.inf if pod.last_seen >= until and not pod.phase else max(pod.last_seen, pod.started or 0)


def _attempts_of(job: JobSpec, pods: Sequence[Pod], node_pools: NodePools, until: Instant) -> list[Attempt]:
    runs = list(_runs(pods, until))
    attempts = []
    for number, run in enumerate(runs):
        together, last = _most_together(run, until), max(run, key=lambda pod: _end_of(pod, until))
        nodes, machines = Counter[str](), [pod.node for pod in together if pod.node]
        for pod in together:
            nodes[_node_of(pod, node_pools)] += pod.gpus
        sized = replace(job, gpus=nodes.total(), pools=node_pools.pools_for(machines, None, last.unit))
        started = max(run[0].started or 0, job.submitted)
        spans = [_span_of(pod, node_pools, until) for pod in run]
        attempt = Attempt(sized, started, {} if "" in nodes else dict(nodes), number, held_spans=spans)
        if (ended := _end_of(last, until)) < math.inf:
            outcome = _outcome(last, is_resumed=run is not runs[-1])
            attempt = replace(attempt, ended=max(ended, started), outcome=outcome)
        attempts.append(attempt)
    return attempts


def _node_of(pod: Pod, node_pools: NodePools) -> str:
    return pod.node and node_pools.name_of(pod.node, None, pod.unit)


def _span_of(pod: Pod, node_pools: NodePools, until: Instant) -> HeldSpan:
    end = _end_of(pod, until)
    return HeldSpan(_node_of(pod, node_pools), pod.gpus, pod.started or 0, None if end == math.inf else end)


def _runs(pods: Sequence[Pod], until: Instant) -> Iterator[list[Pod]]:
    """A retry, or the next of a Job's completions, goes on with the run. Losing every pod ends it."""
    run, last = list[Pod](), None
    for pod in sorted((pod for pod in pods if pod.started), key=lambda pod: pod.started or 0):
        if last and not last.phase and _end_of(last, until) < (pod.started or 0):
            yield run
            run, last = [], None
        run.append(pod)
        last = max(pod, last or pod, key=lambda pod: _end_of(pod, until))
    if run:
        yield run


def _most_together(run: Sequence[Pod], until: Instant) -> list[Pod]:
    most, running = list[Pod](), list[Pod]()
    for pod in run:
        running = [p for p in running if p.started == pod.started or _end_of(p, until) > (pod.started or 0)]
        running.append(pod)
        most = max(running, most, key=lambda pods: sum(pod.gpus for pod in pods))
    return most


def _outcome(last: Pod, is_resumed: bool) -> Outcome:
    if last.phase:
        return "completed" if last.phase == "Succeeded" else "failed"
    return "preempted" if is_resumed else "cancelled"


def _coverage(pods: Sequence[Pod], used: Sequence[Pod], period: ScrapedPeriod) -> tuple[str, ...]:
    since, until = min(period.scraped), max(period.scraped)

    def gpu_hours(pods: Sequence[Pod]) -> float:
        spans = ((pod.gpus, max(pod.started, since), _end_of(pod, until)) for pod in pods if pod.started)
        return sum(gpus * max(min(end, until) - start, 0) for gpus, start, end in spans) / HOUR

    ended = [pod for pod in used if pod.started and _end_of(pod, until) <= until]
    return (
        f"{len(period.scraped) / period.steps:.0%} of the period has data, "
        f"the first at {iso(since)} and the last at {iso(until)}.",
        f"{len(used):,} of {len(pods):,} pods with GPUs became jobs, "
        f"with {gpu_hours(used):,.1f} of their {gpu_hours(pods):,.1f} GPU-hours in the period.",
        f"{sum(not pod.completed for pod in ended):,} of those pods' {len(ended):,} ends are estimated, "
        f"from when the pod was last seen, in steps of {period.step:g} s.",
    )
