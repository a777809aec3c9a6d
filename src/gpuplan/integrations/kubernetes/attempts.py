"""The attempts of workloads and of observed pods, for the snapshot and for the history."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from gpuplan.ingest.jobs import MOST_GPUS, YEAR_2200
from gpuplan.integrations.kubernetes.job_specs import NO_NODE, spec_of, spec_of_observed
from gpuplan.integrations.kubernetes.notes import next_number, open_attempt, recorded_attempts
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    is_bound,
    is_finished,
    pod_end,
    pod_start,
    uid_of,
)
from gpuplan.integrations.kubernetes.observed import ending_of, gpus_by_node, observed_work
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Ending, Workload
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import Instant

log = logging.getLogger(__name__)


def attempts_of(workload: Workload, job: JobSpec) -> list[Attempt]:
    """Its attempts, oldest first. The last has no end if it is under way.

    Without its pods, a run that gpuplan did not start has no nodes, and includes its wait for them.
    """
    attempts = [
        attempt(job, run.started, run.nodes, run.number, Ending(run.ended, "preempted"))
        for run in recorded_attempts(workload.obj)
        if run.ended is not None
    ]
    ending = workload.ending()
    if workload.is_suspended and not ending:
        return attempts
    if run := open_attempt(workload.obj):
        return [*attempts, attempt(job, run.started, run.nodes, run.number, ending)]
    # The pods of a stopped attempt may still be there.
    since = int(attempts[-1].ended or 0) if attempts else 0
    placed = [pod for pod in workload.all_pods if is_bound(pod) and pod_start(pod) >= since]
    if (started := min(map(pod_start, placed), default=workload.resumed)) is None:
        return attempts
    nodes, inventory = Counter[str](), workload.inventory
    for pod in sorted(placed, key=pod_start, reverse=True):  # Later pods take the place of earlier ones.
        if nodes.total() + inventory.gpus_of(pod) <= job.gpus:
            nodes[inventory.nodes.of(pod)] += inventory.gpus_of(pod)
    return [
        *attempts,
        attempt(job, started, dict(sorted((+nodes).items())), next_number(workload.obj), ending),
    ]


def attempt(
    job: JobSpec, started: Instant, nodes: dict[str, int], number: int = 0, ending: Ending | None = None
) -> Attempt:
    """The times come from several clocks, most of which round down to the second."""
    started = max(started, job.submitted)
    if ending is None:
        return Attempt(job, started, nodes, number)
    return Attempt(job, started, nodes, number, max(ending.time, started), ending.outcome)


def ended_attempts(workloads: Workloads, since: Instant) -> list[Attempt]:
    """The attempts in the pools that have ended since then."""
    ended = list(_of_observed_pods(workloads, since))
    for workload in workloads:
        try:
            if _last_end(workload) >= since and (job := spec_of(workload)[0]):
                ended += attempts_of(workload, job)
        except UNREADABLE as error:
            log.warning("%s is left out of the history: %r.", workload, error)

    def ran_here(attempt: Attempt) -> bool:
        is_ours = workloads.inventory.nodes.may_be_ours
        return any(map(is_ours, attempt.nodes)) if attempt.nodes else NO_NODE not in attempt.job.nodes

    return [each for each in ended if each.ended and each.ended >= since and ran_here(each)]


def _last_end(workload: Workload) -> Instant:
    ending = workload.ending()
    return max([ending.time if ending else -1, *(run.ended or -1 for run in recorded_attempts(workload.obj))])


def _of_observed_pods(workloads: Workloads, since: Instant) -> Iterator[Attempt]:
    inventory = workloads.inventory
    owned = {uid_of(pod) for workload in workloads for pod in workload.all_pods}
    pods = [pod for pod in inventory.items(PODS) if uid_of(pod) not in owned]
    if not any(is_finished(pod) and pod_end(pod) >= since for pod in pods):
        return
    # A workload that has been deleted may leave its pods behind, and it is in the history already.
    read = {(kind.resource.api_version, kind.resource.kind) for kind in workloads.kinds if kind.owns_pods}
    for work in observed_work(filter(inventory.gpus_of, pods), inventory):
        is_read = (work.owner.get("apiVersion"), work.owner["kind"]) in read
        if not is_read and not work.unfinished and any(map(is_bound, work.pods)):
            job = spec_of_observed(work, inventory)
            yield attempt(job, work.started, gpus_by_node(work.pods, inventory), 0, ending_of(work.pods))


def with_owners(samples: pd.DataFrame, job_ids: Iterable[str]) -> pd.DataFrame:
    """Fill in `job` for the utilization samples of pods.

    A Job's pod has the Job's name, perhaps an index, and five random characters. The name of any other
    workload's pod begins with the workload's.
    """
    unowned = samples.loc[(samples["job"] == "") & (samples["pod"] != ""), ["namespace", "pod"]]
    if unowned.empty:
        return samples
    known, pods = set(job_ids), unowned["namespace"] + "/" + unowned["pod"]
    parts = (job.split("/") for job in sorted(known))
    of_other_kinds = {f"{p[0]}/{p[2]}": "/".join(p) for p in parts if len(p) == 3 and p[1] != "pod"}

    def owner(pod: str) -> str:
        stem = re.sub(r"-[a-z0-9]{5}$", "", pod)
        candidates = [pod.replace("/", "/pod/", 1), stem, re.sub(r"-[0-9]+$", "", stem)]
        candidates += (
            of_other_kinds.get(pod.rsplit("-", cut)[0], "") for cut in range(1, pod.count("-") + 1)
        )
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
