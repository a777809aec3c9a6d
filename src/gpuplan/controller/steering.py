"""What follows a cycle's actions: the cluster gets the plan's order, and words for each job's owner."""

from collections.abc import Sequence
from functools import cache

from gpuplan.config.settings import Settings
from gpuplan.controller.status.overview import LiveJobs
from gpuplan.controller.status.views import JobView
from gpuplan.installation import Installation
from gpuplan.integrations.interface import Steerable, SteeringResult
from gpuplan.model.units import iso
from gpuplan.storage.audit import AuditRecord, add_audit_records
from gpuplan.storage.cycles import StoredCycle
from gpuplan.storage.database import writing

STEER_AGAIN_SECONDS = 3.0
REASONS = {
    "rank": "Its priority was changed to follow the plan's order.",
    "leave": "A hold would keep it from nodes that Slurm gives to other jobs, or from another partition.",
    "hold": "No other job waits for its nodes any more, or it must wait for an operator.",
}


def steer(
    installation: Installation, stored: StoredCycle, order: Sequence[str], cause: str
) -> SteeringResult:
    """Steer the cluster, and log what that changed.

    No intent is stored first, since all of it is read back from the cluster and can be done twice.
    """
    if not isinstance(installation.cluster, Steerable) or installation.switch() != "running":
        return SteeringResult()

    @cache
    def views() -> dict[str, JobView]:
        return {view.id: view for view in LiveJobs(stored, "apply", installation.settings).all()}

    def explain(job_id: str) -> str:
        return _explanation(installation.settings, view) if (view := views().get(job_id)) else ""

    result = installation.cluster.steer(order, explain, stored.context.snapshot.withheld)
    now = installation.clock()
    if result.done:
        with writing(installation.engine) as connection:
            records = (
                AuditRecord(now, "apply", cause, what, job, applied=now, reason=REASONS[what])
                for job, what in result.done.items()
            )
            add_audit_records(connection, records)
    return result


def _explanation(settings: Settings, view: JobView) -> str:
    """Times are rounded outwards to whole steps, so that the words seldom change."""
    if not view.start:
        return view.reason or ""
    earliest, latest = settings.step_start(view.start.earliest), -settings.step_start(-view.start.latest)
    return f"Expected to start from {iso(earliest)} to {iso(latest)}. {view.reason or ''}"
