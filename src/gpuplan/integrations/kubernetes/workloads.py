"""Reading a workload, which is a Job or a lone pod, as a `JobSpec` and its attempts.

Deleted pods leave no record, so gpuplan notes the attempts that it starts in an annotation on the Job.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import pandas as pd
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from gpuplan.config.settings import Settings
from gpuplan.ingest.description import described
from gpuplan.ingest.jobs import MOST_GPUS, YEAR_2200
from gpuplan.integrations.kubernetes.objects import (
    Object,
    annotations,
    condition,
    controller_of,
    created,
    instant,
    is_terminating,
    key_of,
    labels,
    requests,
)
from gpuplan.model.cluster import Node
from gpuplan.model.jobs import Attempt, JobSpec, Outcome
from gpuplan.model.units import Instant

if TYPE_CHECKING:  # It loads the Kubernetes client, which reading files and writing reports do not need.
    from gpuplan.integrations.kubernetes.inventory import Inventory

QUEUE = "gpuplan/queue"
DESCRIPTION = "gpuplan/job"
RUNS = "gpuplan/runs"
RUNS_KEPT = 5
KUEUE = "kueue.x-k8s.io/queue-name"
# No nodes at all would mean any node.
NO_NODE = "(none matches its selector, affinity and tolerations)"
LATEST_NOTED: Instant = 7e9
_Time = Annotated[float, Field(ge=0, le=LATEST_NOTED)]


def spec_of_job(job: Object, inventory: "Inventory") -> tuple[JobSpec | None, str | None]:
    """A live Job with the nodes that it may use, and a warning if its description had to be ignored."""
    if (plain := job_spec_of(job)) is None:
        return None, None
    plain = replace(plain, managed=is_managed(job, inventory.settings))
    located = _with_eligible_nodes(plain, job["spec"]["template"]["spec"], inventory)
    return as_described(job, located, inventory.settings)


def spec_of_pod(pod: Object, inventory: "Inventory") -> JobSpec:
    """A pod that belongs to no Job or service. gpuplan plans around it, and never starts it."""
    located = _with_eligible_nodes(plain_spec_of_pod(pod), pod["spec"], inventory)
    text = annotations(pod).get(DESCRIPTION, "")
    return described(located, pod["metadata"]["namespace"], text, inventory.settings)[0]


def plain_spec_of_pod(pod: Object) -> JobSpec:
    """What the pod's own fields ask for."""
    metadata, asked = pod["metadata"], requests(pod["spec"])
    return JobSpec(
        id=f"{metadata['namespace']}/pod/{metadata['name']}",
        submitted=created(pod),
        gpus=asked.gpus,
        gpus_per_node=asked.gpus,
        cpus=asked.cpus,
        memory_gb=asked.memory_gb,
        limit_seconds=pod["spec"].get("activeDeadlineSeconds"),
        description={"user": metadata["namespace"], "name": controller_of(pod).get("name", metadata["name"])},
        manager="kubernetes",
        managed=False,
    )


def is_managed(job: Object, settings: Settings) -> bool:
    """Whether gpuplan plans this Job, be it only in shadow."""
    queue = settings.queue(labels(job).get(QUEUE, ""))
    if queue is None or KUEUE in labels(job) or is_terminating(job):
        return False
    return not queue.apply or bool(job["spec"].get("suspend")) or open_attempt(job) is not None


def is_applied(job: Object, settings: Settings) -> bool:
    """Whether gpuplan may really start and stop this Job."""
    queue = settings.queue(labels(job).get(QUEUE, ""))
    return queue is not None and queue.apply and is_managed(job, settings)


def job_spec_of(job: Object) -> JobSpec | None:
    """What the Job's own fields ask for, or None if that is no GPU. Its namespace is its user and team."""
    pod, pods = requests(job["spec"]["template"]["spec"]), pod_count(job)
    if not pod.gpus * pods:
        return None
    namespace, owner = job["metadata"]["namespace"], controller_of(job)
    name = owner.get("name") or job["metadata"].get("generateName", "").rstrip("-") or job["metadata"]["name"]
    return JobSpec(
        id=key_of(job),
        submitted=created(job),
        gpus=pod.gpus * pods,
        gpus_per_node=pod.gpus,
        cpus=pod.cpus,
        memory_gb=pod.memory_gb,
        limit_seconds=job["spec"].get("activeDeadlineSeconds") or None,
        team=namespace,
        queue=labels(job).get(QUEUE, ""),
        description={"user": namespace, "name": name},
        manager="kubernetes",
    )


def as_described(job: Object, plain: JobSpec, settings: Settings) -> tuple[JobSpec, str | None]:
    """Add the Job's team and its description. Also returns a warning if that had to be ignored."""
    namespace = job["metadata"]["namespace"]
    job_spec, warning = described(plain, namespace, annotations(job).get(DESCRIPTION, ""), settings)
    after = tuple(name if "/" in name else f"{namespace}/{name}" for name in job_spec.after)
    return replace(job_spec, after=after) if after else job_spec, warning


def pod_count(job: Object, succeeded: int = 0) -> int:
    """How many pods run together, once that many have succeeded."""
    parallelism: int = job["spec"].get("parallelism", 1)
    completions: int | None = job["spec"].get("completions")
    together = parallelism - succeeded if completions is None else min(parallelism, completions - succeeded)
    return max(0, together)


def ending_of(job: Object) -> tuple[Instant, Outcome] | None:
    """When and how the Job ended, or None if it has not."""
    if not (ending := condition(job, "Complete") or condition(job, "Failed")):
        return None
    # A controller other than Kubernetes' own may give no time.
    time = ending.get("lastTransitionTime") or job["status"].get("startTime")
    ended = instant(time) if time else created(job)
    if ending["type"] == "Complete":
        return ended, "completed"
    return ended, "timeout" if ending.get("reason") == "DeadlineExceeded" else "failed"


def attempts_of(job: Object, job_spec: JobSpec, pods: Sequence[Object] = ()) -> list[Attempt]:
    """The Job's attempts, oldest first. The last has no end if the Job is under way.

    Without its `pods`, a run that gpuplan did not start has no nodes, and includes its wait for them.
    """
    attempts = [
        _attempt(job_spec, run.started, run.nodes, run.number, (run.ended, "preempted"))
        for run in recorded_attempts(job)
        if run.ended is not None
    ]
    ending, resumed = ending_of(job), job.get("status", {}).get("startTime")
    if job["spec"].get("suspend") and not ending:
        return attempts
    if run := open_attempt(job):
        return [*attempts, _attempt(job_spec, run.started, run.nodes, run.number, ending)]
    placed = [pod for pod in pods if pod["spec"].get("nodeName")]
    if not (placed or resumed):
        return attempts
    started = min(map(pod_start, placed)) if placed else instant(resumed)
    nodes: Counter[str] = Counter()
    for pod in sorted(placed, key=pod_start)[-pod_count(job) :]:
        nodes[pod["spec"]["nodeName"]] += requests(pod["spec"]).gpus
    return [*attempts, _attempt(job_spec, started, dict(nodes), next_number(job), ending)]


def pod_start(pod: Object) -> Instant:
    """When it took its GPUs."""
    scheduled = condition(pod, "PodScheduled") or {}
    time = scheduled.get("lastTransitionTime") or pod.get("status", {}).get("startTime")
    return instant(time) if time else created(pod)


class RecordedAttempt(BaseModel, frozen=True):
    """An attempt that gpuplan started, as it is noted on the Job.

    It has `begun` once all its pods have run together. `ended` is set only if it was suspended again.
    `free_by` is when the grace periods end of the pods that were terminating on its nodes as it started.
    """

    number: int = Field(ge=0, le=1_000_000)
    started: _Time
    nodes: dict[str, Annotated[PositiveInt, Field(le=1024)]]
    begun: bool = False
    pinned: bool = True
    ended: _Time | None = None
    free_by: _Time = 0


class _AttemptsAnnotation(BaseModel):
    version: Literal[1] = 1
    uid: str
    runs: Sequence[RecordedAttempt]


def recorded_attempts(job: Object) -> Sequence[RecordedAttempt]:
    """The noted attempts. A note that is damaged, or was copied from another Job, counts as none."""
    if RUNS not in annotations(job):
        return ()
    try:
        note = _AttemptsAnnotation.model_validate_json(annotations(job)[RUNS])
    except ValidationError:
        return ()
    return note.runs if note.uid == job["metadata"].get("uid") else ()


def open_attempt(job: Object) -> RecordedAttempt | None:
    runs = recorded_attempts(job)
    return runs[-1] if runs and runs[-1].ended is None else None


def next_number(job: Object) -> int:
    return max((run.number + 1 for run in recorded_attempts(job) if run.ended is not None), default=0)


def attempts_annotation(job: Object, run: RecordedAttempt | None) -> dict[str, str | None]:
    """The change of annotations that puts `run` in the place of the open one."""
    earlier = [other for other in recorded_attempts(job) if other.ended is not None]
    runs = [*earlier, run] if run else earlier
    note = _AttemptsAnnotation(uid=job["metadata"]["uid"], runs=runs[-RUNS_KEPT:])
    return {RUNS: note.model_dump_json() if runs else None}


def with_owners(samples: pd.DataFrame, job_ids: Iterable[str]) -> pd.DataFrame:
    """Fill in `job` for the utilization samples of pods.

    A Job's pod has the Job's name, perhaps an index, and five random characters.
    """
    unowned = samples.loc[(samples["job"] == "") & (samples["pod"] != ""), ["namespace", "pod"]]
    if unowned.empty:
        return samples
    known, pods = set(job_ids), unowned["namespace"] + "/" + unowned["pod"]

    def owner(pod: str) -> str:
        stem = re.sub(r"-[a-z0-9]{5}$", "", pod)
        candidates = pod.replace("/", "/pod/", 1), stem, re.sub(r"-[0-9]+$", "", stem)
        return next((job for job in candidates if job in known), "")

    owners = pods.map({pod: owner(pod) for pod in pods.unique()})
    return samples.assign(job=owners.reindex(samples.index).fillna(samples["job"]).astype("str"))


def check_range(job: JobSpec, attempts: Sequence[Attempt]) -> None:
    """Raise `ValueError` for values that the API server would never send, but that a file may hold."""
    times = [job.submitted, *(attempt.ended or attempt.started for attempt in attempts)]
    if not all(0 <= time < YEAR_2200 for time in times):
        raise ValueError("a time is not between 1970 and 2200")
    sizes = [job.gpus, *(attempt.gpus for attempt in attempts)]
    if not all(isinstance(gpus, int) and 1 <= gpus <= MOST_GPUS for gpus in sizes):
        raise ValueError(f"its GPUs are not a whole number from 1 to {MOST_GPUS:,}")
    if not 0 <= (job.limit_seconds or 0) < YEAR_2200:
        raise ValueError("its activeDeadlineSeconds is out of range")
    if not all(isinstance(text, str) for text in (job.team, job.queue, job.description["name"])):
        raise ValueError("a name is not text")


def _attempt(
    job: JobSpec, started: Instant, nodes: dict[str, int], number: int, end: tuple[Instant, Outcome] | None
) -> Attempt:
    """The times come from several clocks, most of which round down to the second."""
    started = max(started, job.submitted)
    if end is None:
        return Attempt(job, started, nodes, number)
    return Attempt(job, started, nodes, number, max(end[0], started), end[1])


def _with_eligible_nodes(job: JobSpec, pod_spec: Object, inventory: "Inventory") -> JobSpec:
    """Keep the job to the nodes that admit its pods, and say what it needs on each."""
    if not (eligible := inventory.eligible(pod_spec)):
        return replace(job, pools=inventory.node_pools.pools, nodes=(NO_NODE,))
    pools = tuple(dict.fromkeys(node.pool for node in eligible))
    narrowed = len(eligible) < sum(node.pool in pools for node in inventory.pool_nodes.values())
    pod_gpus = job.gpus_per_node or job.gpus
    together = _pods_per_node(job.gpus // pod_gpus, pod_gpus, eligible)
    return replace(
        job,
        pools=pools,
        nodes=tuple(node.name for node in eligible) if narrowed else (),
        gpus_per_node=pod_gpus * together,
        cpus=job.cpus * together,
        memory_gb=job.memory_gb * together,
    )


def _pods_per_node(pods: int, pod_gpus: int, nodes: Sequence[Node]) -> int:
    """One, unless there are too few nodes for that. Then the fewest that share the pods out evenly."""
    most = min(pods, max(node.gpus for node in nodes) // pod_gpus) if pods > 1 else 0
    for together in (count for count in range(1, most + 1) if pods % count == 0):
        islands = Counter((node.pool, node.island) for node in nodes if node.gpus >= together * pod_gpus)
        if max(islands.values()) * together >= pods:
            return together
    return 1
