"""Forgetting what was planned for a job that its user has since edited, or replaced by another of its id."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import TypeVar

from gpuplan.model.eligibility import OBSTACLES
from gpuplan.model.snapshot import Snapshot
from gpuplan.scheduler.state import SchedulerState

T = TypeVar("T")

_request = attrgetter("submitted", "gpus", "max_gpus", "gpus_per_node", "limit_seconds", "queue", *OBSTACLES)


def without_edited_jobs(state: SchedulerState, before: Snapshot, now: Snapshot) -> SchedulerState:
    """The state, in which a waiting job that has changed since `before` is as new to the plan.

    Reservations and proposals are not touched here, since the cycle checks them against the job as it is.
    """
    known = {job.id: job for job in before.waiting}
    changed = [(old, job) for job in now.waiting if (old := known.get(job.id)) and old != job]
    edited = {
        job.id
        for old, job in changed
        if _request(old) != _request(job)
        or not set(job.after) <= set(old.after)
        # A job that was stopped is not ready until it has gone, and that time keeps moving.
        or (job.id not in state.progress and max(old.ready, now.time) != max(job.ready, now.time))
    }
    # Work is counted in seconds on the GPUs that the job asked for.
    resized = {job.id for old, job in changed if old.gpus != job.gpus}
    submitted = {job.id: job.submitted for job in (*before.waiting, *(a.job for a in before.running))}
    replaced = {
        job.id
        for job in now.waiting
        if job.id in state.progress or job.id in state.backoffs
        if job.submitted > submitted.get(job.id, before.time - 1)
    }
    if not (edited or replaced):
        return state
    held = tuple(job_id for job_id in state.plan.held if job_id not in edited)
    return replace(
        state,
        plan=replace(state.plan, starts=_without(state.plan.starts, edited), held=held),
        start_estimates=_without(state.start_estimates, edited),
        progress=_without(state.progress, resized | replaced),
        backoffs=_without(state.backoffs, replaced),
    )


def _without(by_job: Mapping[str, T], job_ids: Collection[str]) -> dict[str, T]:
    return {job_id: value for job_id, value in by_job.items() if job_id not in job_ids}
