"""One job, live or ended, with what gpuplan did about it."""

import re
from dataclasses import asdict
from difflib import get_close_matches

from gpuplan.domain.errors import InputError
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Submission
from gpuplan.history.jobs import UNFINISHED
from gpuplan.reporting.status import AuditEntry, JobDetail, JobView
from gpuplan.runtime.status.jobs import LiveJobs, job_view
from gpuplan.runtime.status.source import Source
from gpuplan.storage.audit import read_audit
from gpuplan.storage.lookup import last_attempt, latest_ids

MOST_ENTRIES = 200
IDS_SEARCHED = 2000
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class UnknownJobError(InputError):
    """The message names the nearest ids."""


def read_job(source: Source, job_id: str) -> JobDetail:
    live = LiveJobs(source.state, source.mode).all() if source.states else []
    job = next((job for job in live if job.id == job_id), None) or _ended(source, job_id)
    if job is None:
        nearest = ", ".join(map(repr, _nearest(source, job_id, live)))
        hint = f"The nearest: {nearest}." if nearest else "`gpuplan status` lists those that run or wait."
        raise UnknownJobError(f"No job has the id {job_id!r}. {hint}")
    # Ids are reused, so entries from before its submission are another job's.
    entries = audit_entries(source, job.submitted, job_id, MOST_ENTRIES)
    cycle = source.state.basis.snapshot.time if source.states else None
    own = [entry for entry in entries if entry.action != "scale"]
    return JobDetail(time=source.now, cycle=cycle, job=job, audit=own)


def audit_entries(source: Source, since: Instant, subject: str | None, most: int) -> list[AuditEntry]:
    if subject and _UNSTORABLE.search(subject):
        return []
    return [AuditEntry(**asdict(entry)) for entry in read_audit(source.engine, since, subject, most)]


def _ended(source: Source, job_id: str) -> JobView | None:
    row = None if _UNSTORABLE.search(job_id) else last_attempt(source.history, job_id)
    if row is None:
        return None
    team, queue, description = row.team or "", row.queue or "", row.description or {}
    job = Submission(row.id, row.submitted, row.gpus, team=team, queue=queue, description=description)
    if row.outcome in UNFINISHED:
        return job_view(job, "ended", started=row.started, reason="It is gone, with no record of its end.")
    end = (row.started or row.submitted) + (row.run_seconds or 0)
    return job_view(job, "ended", started=row.started, end=end, outcome=row.outcome)


def _nearest(source: Source, wanted: str, live: list[JobView]) -> list[str]:
    """People type a job's name, or its id without the prefix."""
    ids = list(dict.fromkeys([*(job.id for job in live), *latest_ids(source.history, IDS_SEARCHED)]))
    named = [job.id for job in live if job.name == wanted]
    ending = sorted((known for known in ids if wanted and known.endswith(wanted)), key=len)
    return (list(dict.fromkeys([*named, *ending])) or get_close_matches(wanted, ids))[:3]
