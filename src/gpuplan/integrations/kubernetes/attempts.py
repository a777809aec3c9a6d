"""The attempts of workloads and of observed pods, for the snapshot and for the history."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from gpuplan.integrations.kubernetes.job_specs import NO_NODE, spec_of, spec_of_observed
from gpuplan.integrations.kubernetes.objects import (
    UNREADABLE,
    is_bound,
    is_finished,
    pod_end,
    pod_start,
    uid_of,
)
from gpuplan.integrations.kubernetes.observed import ending_of, gpus_by_node, observed_work, spans_of
from gpuplan.integrations.kubernetes.recorded_attempts import next_number, open_attempt, recorded_attempts
from gpuplan.integrations.kubernetes.resources import PODS
from gpuplan.integrations.kubernetes.workloads import Workloads
from gpuplan.integrations.kubernetes.workloads.interface import Ending, Workload
from gpuplan.model.jobs import Attempt, HeldSpan, JobSpec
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
    # The pods of a stopped attempt may still be there.
    since = int(attempts[-1].ended or 0) if attempts else 0
    placed = [pod for pod in workload.all_pods if is_bound(pod) and pod_start(pod) >= since]
    spans = spans_of(placed, workload.inventory)
    if run := open_attempt(workload.obj):
        spans = tuple(span for span in spans if span.until is None or span.until > run.started)
        # An operator may delete some pods at the end, and the rest must not pass for the whole run.
        is_partial = ending and sum(span.gpus for span in spans) < sum(run.nodes.values())
        return [
            *attempts,
            attempt(job, run.started, run.nodes, run.number, ending, () if is_partial else spans),
        ]
    if (started := min(map(pod_start, placed), default=workload.resumed)) is None:
        return attempts
    nodes, inventory = Counter[str](), workload.inventory
    for pod in sorted(placed, key=pod_start, reverse=True):  # Later pods take the place of earlier ones.
        if nodes.total() + inventory.gpus_of(pod) <= job.gpus:
            nodes[inventory.nodes.of(pod)] += inventory.gpus_of(pod)
    return [
        *attempts,
        attempt(job, started, dict(sorted((+nodes).items())), next_number(workload.obj), ending, spans),
    ]


def attempt(
    job: JobSpec,
    started: Instant,
    nodes: dict[str, int],
    number: int = 0,
    ending: Ending | None = None,
    spans: Sequence[HeldSpan] = (),
) -> Attempt:
    """An attempt with its times put in order, since they come from clocks that round down to the second."""
    started = max(started, job.submitted)
    if ending is None:
        return Attempt(job, started, nodes, number, held_spans=spans)
    return Attempt(job, started, nodes, number, max(ending.time, started), ending.outcome, held_spans=spans)


def ended_attempts(workloads: Workloads, since: Instant) -> list[Attempt]:
    """The attempts in the pools that have ended since then.

    A job that was deleted before its end, or while nothing watched, is not among them. The history records
    such a job as cancelled.
    """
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
            nodes, spans = gpus_by_node(work.pods, inventory), spans_of(work.pods, inventory)
            yield attempt(job, work.started, nodes, 0, ending_of(work.pods), spans)
