"""The runs that gpuplan started, which it notes on the Job because deleted pods leave no record.

A Job, read as a submission and its attempts.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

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
    key_of,
    labels,
    requests,
)
from gpuplan.model.jobs import Attempt, JobSpec, Outcome
from gpuplan.model.units import Instant

RUNS = "gpuplan/runs"
RUNS_KEPT = 5

_Time = Annotated[float, Field(ge=0, le=7e9)]

QUEUE = "gpuplan/queue"
DESCRIPTION = "gpuplan/job"


class RecordedAttempt(BaseModel, frozen=True):
    """It has `begun` once all its pods have run together. `ended` is set only if it was suspended again."""

    number: int = Field(ge=0, le=1_000_000)
    started: _Time
    nodes: dict[str, Annotated[PositiveInt, Field(le=1024)]]
    begun: bool = False
    pinned: bool = True
    ended: _Time | None = None


class _Note(BaseModel):
    version: Literal[1] = 1
    uid: str
    runs: Sequence[RecordedAttempt]


def recorded_attempts(job: Object) -> Sequence[RecordedAttempt]:
    """A note that is damaged, or was copied from another Job, counts as none."""
    if RUNS not in annotations(job):
        return ()
    try:
        note = _Note.model_validate_json(annotations(job)[RUNS])
    except ValidationError:
        return ()
    return note.runs if note.uid == job["metadata"].get("uid") else ()


def open_attempt(job: Object) -> RecordedAttempt | None:
    runs = recorded_attempts(job)
    return runs[-1] if runs and runs[-1].ended is None else None


def next_number(job: Object) -> int:
    return max((run.number + 1 for run in recorded_attempts(job) if run.ended is not None), default=0)


def noting(job: Object, run: RecordedAttempt | None) -> dict[str, str | None]:
    """The change of annotations that puts `run` in the place of the open one."""
    runs = [
        *(earlier for earlier in recorded_attempts(job) if earlier.ended is not None),
        *([run] if run else []),
    ]
    note = _Note(uid=job["metadata"]["uid"], runs=runs[-RUNS_KEPT:])
    return {RUNS: note.model_dump_json() if runs else None}


def pod_count(job: Object, succeeded: int = 0) -> int:
    """How many pods run together, once that many have succeeded."""
    parallelism: int = job["spec"].get("parallelism", 1)
    completions: int | None = job["spec"].get("completions")
    return max(
        0, parallelism - succeeded if completions is None else min(parallelism, completions - succeeded)
    )


def job_spec_of(job: Object) -> JobSpec | None:
    """None if it asks for no GPU. Its namespace stands for its user and its team."""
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
    """With its team and what its annotation says, and a warning if that had to be ignored."""
    namespace = job["metadata"]["namespace"]
    said, warning = described(plain, namespace, annotations(job).get(DESCRIPTION, ""), settings)
    after = tuple(name if "/" in name else f"{namespace}/{name}" for name in said.after)
    return replace(said, after=after) if after else said, warning


def ending_of(job: Object) -> tuple[Instant, Outcome] | None:
    if done := condition(job, "Complete"):
        return instant(done["lastTransitionTime"]), "completed"
    if failed := condition(job, "Failed"):
        timed_out = failed.get("reason") == "DeadlineExceeded"
        return instant(failed["lastTransitionTime"]), "timeout" if timed_out else "failed"
    return None


def attempts_of(job: Object, submission: JobSpec, pods: Sequence[Object] = ()) -> list[Attempt]:
    """Oldest first. The last has no end if the Job is under way.

    Without its `pods`, a run that gpuplan did not start has no nodes, and includes its wait for them.
    """
    attempts = [
        _attempt(submission, run.started, run.nodes, run.number, (run.ended, "preempted"))
        for run in recorded_attempts(job)
        if run.ended is not None
    ]
    ending, resumed = ending_of(job), job.get("status", {}).get("startTime")
    if job["spec"].get("suspend") and not ending:
        return attempts
    if run := open_attempt(job):
        return [*attempts, _attempt(submission, run.started, run.nodes, run.number, ending)]
    placed = [pod for pod in pods if pod["spec"].get("nodeName")]
    if not (placed or resumed):
        return attempts
    started = min(map(pod_start, placed)) if placed else instant(resumed)
    nodes: Counter[str] = Counter()
    for pod in sorted(placed, key=pod_start)[-pod_count(job) :]:
        nodes[pod["spec"]["nodeName"]] += requests(pod["spec"]).gpus
    return [*attempts, _attempt(submission, started, dict(nodes), next_number(job), ending)]


def pod_start(pod: Object) -> Instant:
    """When it took its GPUs."""
    scheduled = condition(pod, "PodScheduled") or {}
    time = scheduled.get("lastTransitionTime") or pod.get("status", {}).get("startTime")
    return instant(time) if time else created(pod)


def _attempt(
    job: JobSpec, started: Instant, nodes: dict[str, int], number: int, end: tuple[Instant, Outcome] | None
) -> Attempt:
    """The times come from several clocks, most of which round down to the second."""
    started = max(started, job.submitted)
    if end is None:
        return Attempt(job, started, nodes, number)
    return Attempt(job, started, nodes, number, max(end[0], started), end[1])


def check_range(job: JobSpec, attempts: Sequence[Attempt]) -> None:
    """The API server vouches for what it sends, but a file may hold anything."""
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
