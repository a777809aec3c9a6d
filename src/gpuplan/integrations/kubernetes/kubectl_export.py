"""A user's export of `kubectl get jobs -o json`. Pods in the same list say when and where each Job ran.

Any nodes in it say what kind of GPU that was. For GPUs that were claimed, the list also needs
`resourceclaimtemplates`, `resourceclaims`, `deviceclasses` and `resourceslices`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gpuplan.config.settings import Settings
from gpuplan.ingest.description import summary_of
from gpuplan.ingest.export import BadRow, Export
from gpuplan.ingest.jobs import JOB_COLUMNS, MOST_GPUS, YEAR_2200, job_table
from gpuplan.integrations.kubernetes.attempts import attempts_of
from gpuplan.integrations.kubernetes.devices import READS, Devices, gpu_type_in
from gpuplan.integrations.kubernetes.inventory import Inventory
from gpuplan.integrations.kubernetes.job_specs import as_described, plain_spec_of
from gpuplan.integrations.kubernetes.nodes import Nodes
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    Object,
    controller_of,
    is_bound,
    is_finished,
    pod_end,
    pod_start,
    status_of,
)
from gpuplan.integrations.kubernetes.resources import NODES
from gpuplan.integrations.kubernetes.workloads.job import Job
from gpuplan.model.errors import InputError
from gpuplan.model.gpu_units import WHOLE, unit_in
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import Instant

COMMAND = "kubectl get jobs,pods --all-namespaces -o json"


def is_kubernetes(document: Any) -> bool:
    return isinstance(document, dict) and "apiVersion" in document and isinstance(document.get("kind"), str)


def jobs_export(path: Path, document: Object, settings: Settings) -> Export:
    items = document.get("items") or [] if document["kind"].endswith("List") else [document]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(f"{path}: its items are not Kubernetes objects. Export them with `{COMMAND}`.")
    # The API server names the kind once, in the list's own.
    kinds = [str(item.get("kind") or document["kind"].removesuffix("List")) for item in items]
    if items and "Job" not in kinds:
        raise InputError(
            f"{path}: holds Kubernetes objects of the kind {kinds[0][:40]}, and no Job. Export Jobs with "
            f"`{COMMAND}`, or rebuild past jobs with `gpuplan import --prometheus DAYS`."
        )
    reader, bad_rows = _JobListReader(settings), []
    for index in sorted(range(len(items)), key=lambda index: kinds[index] == "Job"):
        try:
            reader.add(kinds[index], items[index])
        except UNREADABLE as error:
            fault = f"is not a {kinds[index]} as Kubernetes writes one ({repr(error)[:100]})"
            bad_rows.append(BadRow(f"item {index + 1}", fault))
    table = job_table(reader.ran, reader.waiting, reader.latest())
    return Export(
        "jobs",
        "Kubernetes Jobs",
        table.sort_values("submitted", kind="stable", ignore_index=True),
        stated=tuple(JOB_COLUMNS),
        understood=tuple(reader.notes()),
        left_out=reader.left_out,
        bad_rows=tuple(bad_rows),
        withdrawn=reader.withdrawn,
    )


class _JobListReader:
    """Collects the attempts and waiting jobs of a list. Jobs must be added last."""

    def __init__(self, settings: Settings) -> None:
        self._others = defaultdict[str, list[Object]](list)
        self._inventory = Inventory(settings, lambda resource: self._others[resource.kind])
        self._pods = defaultdict[str | None, list[Object]](list)
        self._seen: set[tuple[str, Instant]] = set()
        self._bare = settings.model_copy(update={"nodes": ()})
        self._warnings: list[str] = []
        self._incomplete, self._last_pod_event = 0, 0.0
        self.ran: list[Attempt] = []
        self.waiting: list[JobSpec] = []
        self.withdrawn: list[tuple[str, Instant]] = []
        self.left_out = Counter[str]()

    def add(self, kind: str, obj: Object) -> None:
        if kind == "Pod":
            self._pods[controller_of(obj).get("uid")].append(obj)
        if kind == NODES.kind:  # Read alone first, so that a damaged one spoils no Job.
            Nodes(self._bare, [obj], Devices(self._bare, lambda _: ()))
        if kind in (resource.kind for resource in (NODES, *READS)) or "resourceClaims" in obj.get("spec", ()):
            self._others[kind].append(obj)
        if kind != "Job":
            self.left_out["objects that are not Jobs"] += 1
        elif (plain := plain_spec_of(workload := Job(obj, self._inventory))) is None:
            self.left_out["jobs without GPUs"] += 1
        elif (plain.id, plain.submitted) in self._seen:
            self.left_out["repeats"] += 1
        else:
            job, warning = as_described(workload, plain)
            self._add_job(workload, job)
            self._warnings += [warning] if warning else []
            self._seen.add((plain.id, plain.submitted))

    def latest(self) -> Instant:
        """The export was made no earlier than this."""
        moments = [*(a.ended or a.started for a in self.ran), *(job.submitted for job in self.waiting)]
        return max([*moments, self._last_pod_event])

    def notes(self) -> list[str]:
        notes = summary_of(self._warnings)
        if any(attempt.ended is None for attempt in self.ran):
            latest = datetime.fromtimestamp(self.latest(), UTC)
            notes.append(f"Running jobs are as of {latest:%Y-%m-%d %H:%M} UTC, the file's latest time.")
        if unplaced := sum(not attempt.nodes for attempt in self.ran):
            notes.append(f"Runs with no pods in the file, which include any wait for nodes: {unplaced:,}.")
        if self._incomplete:
            notes.append(f"Jobs that lack some of their pods, whose hours are too low: {self._incomplete:,}.")
        return notes

    def _add_job(self, workload: Job, job: JobSpec) -> None:
        pods = workload.all_pods = self._pods[workload.obj["metadata"].get("uid", "")]
        job = replace(job, pools=self._pools_of(workload))
        # A Job has a start time as soon as it has pods, even if no node takes them.
        is_pending = pods and not workload.ending() and not any(map(is_bound, pods))
        attempts = [a for a in attempts_of(workload, job) if a.ended is not None or not is_pending]
        check_range(job, attempts)
        if attempts:
            times = (pod_end(pod) if is_finished(pod) else pod_start(pod) for pod in filter(is_bound, pods))
            self._last_pod_event = max([self._last_pod_event, *(time for time in times if time < YEAR_2200)])
            made = sum(status_of(workload.obj).get(count, 0) for count in ("succeeded", "failed", "active"))
            self._incomplete += bool(attempts[-1].held_spans) and len(pods) < made
            self.ran += attempts
        elif workload.ending():
            self.left_out["jobs cancelled before they ran"] += 1
            self.withdrawn.append((job.id, job.submitted))
        else:
            self.waiting.append(job)

    def _pools_of(self, workload: Job) -> tuple[str, ...]:
        """The pool that its selector and its resource point to, or else all that it may have used."""
        spec, node_pools = workload.obj["spec"]["template"]["spec"], self._inventory.nodes.node_pools
        ask = self._inventory.devices.gpu_request_of_template(spec, workload.namespace)
        assert ask
        gpu_type = gpu_type_in(spec.get("nodeSelector", {}), ask.resource)
        unit = ask.unit if ask.unit and ask.unit != WHOLE else unit_in(gpu_type)
        resources = {name: self._inventory.settings.pool(name).gpu_resource for name in node_pools.pools}
        own = tuple(name for name, resource in resources.items() if resource == ask.resource)
        return (
            (node_pools.pools_for((), gpu_type, unit) if gpu_type or not own else ())
            or own
            or tuple(name for name, resource in resources.items() if not resource)
        )


def check_range(job: JobSpec, attempts: Sequence[Attempt]) -> None:
    """Raise `ValueError` for values that the API server would never send, but that a file may hold."""
    times = [job.submitted, *(attempt.ended or attempt.started for attempt in attempts)]
    spans = [span for attempt in attempts for span in attempt.held_spans]
    times += (span.since for span in spans)
    if not all(0 <= time < YEAR_2200 for time in times):
        raise ValueError("a time is not between 1970 and 2200")
    sizes = [job.gpus, *(attempt.gpus for attempt in attempts), *(span.gpus for span in spans)]
    if not all(isinstance(gpus, int) and 1 <= gpus <= MOST_GPUS for gpus in sizes):
        raise ValueError(f"its GPUs are not a whole number from 1 to {MOST_GPUS:,}")
    if not 0 <= (job.limit_seconds or 0) < YEAR_2200:
        raise ValueError("its activeDeadlineSeconds is out of range")
    if not all(isinstance(text, str) for text in (job.team, job.queue, job.description["name"])):
        raise ValueError("a name is not text")
