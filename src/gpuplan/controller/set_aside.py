"""Finding the jobs that planning fails on, so that the rest can be planned without them.

When planning fails, it is tried again on ever smaller parts of the queue. What that finds is stored, so later
cycles pay nothing until a job is edited, or is due to be tried again.

A waiting job that is set aside is not started, nor are those that depend on it. A running one keeps its GPUs,
and is not stopped. That planning fails on a job is a bug, and the event loop's log has the traceback.
"""

import logging
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TypeVar

from sqlalchemy.exc import DBAPIError

from gpuplan.controller.stand_ins import plain, without_jobs
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import JobSpec
from gpuplan.model.problem import dependencies_first
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, MINUTE, Instant, iso
from gpuplan.scheduler.safeguards import pause_after
from gpuplan.storage.journal import Journal
from gpuplan.storage.state_folder import OperatingMode

T = TypeVar("T")

FIRST_PAUSE, LONGEST_PAUSE = 5 * MINUTE, 4 * HOUR
# After this many trials, a part that fails is set aside whole, and its search goes on a minute later.
MOST_TRIALS = 40
# Once this many jobs that differ only in their ids have failed, as an array's do, so have the others.
ENOUGH_ALIKE = 3
# No job is ever blamed for these.
SYSTEM_ERRORS = (OSError, DBAPIError, OutageError)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SetAside:
    """Why a job is left out of planning. That lasts `until`, or until its `fingerprint` changes.

    With no `failures`, it is only one of several jobs that failed together.
    """

    fingerprint: int
    error: str
    until: Instant
    failures: int


def load(journal: Journal, mode: OperatingMode) -> dict[str, SetAside]:
    return {job_id: SetAside(**each) for job_id, each in (journal.get(f"{mode} set aside") or {}).items()}


def store(journal: Journal, mode: OperatingMode, aside: Mapping[str, SetAside]) -> None:
    journal.put(f"{mode} set aside", {job_id: asdict(each) for job_id, each in aside.items()})


def reasons(aside: Mapping[str, SetAside]) -> dict[str, str]:
    return {
        job_id: f"Planning fails on {'it' if each.failures else 'it or a job near it'} ({each.error}). "
        f"It is tried again at {iso(round(each.until))}, or when it is edited."
        for job_id, each in aside.items()
    }


def despite_jobs(
    plan: Callable[[Snapshot], T],
    snapshot: Snapshot,
    earlier: Mapping[str, SetAside],
    trial: Callable[[Snapshot], object] | None = None,
) -> tuple[T, dict[str, SetAside]]:
    """What `plan` gives without the jobs that it fails on, and those jobs. Any other fault is raised.

    `plan` may be called many times, so it must change nothing. The search calls `trial` instead, if given.
    """
    jobs = {job.id: job for job in (*snapshot.waiting, *(attempt.job for attempt in snapshot.running))}
    known = {
        i: each for i, each in earlier.items() if i in jobs and each.fingerprint == _fingerprint(jobs[i])
    }
    aside = {job_id: each for job_id, each in known.items() if each.until > snapshot.time}
    try:
        return plan(without_jobs(snapshot, aside)), aside
    except SYSTEM_ERRORS:
        raise
    except Exception as error:
        if not _plans_a_plain_job(trial or plan, snapshot, jobs):
            raise
        log.warning("Planning failed, so the jobs at fault are looked for.", exc_info=error)
    suspects = {job_id: job for job_id, job in jobs.items() if job_id not in aside}
    aside |= _search(trial or plan, snapshot, suspects, known)
    return plan(without_jobs(snapshot, aside)), aside


def _plans_a_plain_job(
    trial: Callable[[Snapshot], object], snapshot: Snapshot, jobs: Mapping[str, JobSpec]
) -> bool:
    """Whether planning works at all. A fault that any job would meet is not a job's."""
    bare = without_jobs(snapshot, jobs)
    queues = {job.queue: job for job in snapshot.waiting if job.managed}
    examples = [
        JobSpec(f"example {n}", 1, submitted=snapshot.time, queue=plain(job, snapshot.time).queue)
        for n, job in enumerate(queues.values())
    ]
    return _error_of(trial, replace(bare, waiting=examples)) is None


def _search(
    trial: Callable[[Snapshot], object],
    snapshot: Snapshot,
    suspects: Mapping[str, JobSpec],
    known: Mapping[str, SetAside],
) -> dict[str, SetAside]:
    """Add parts of the suspects to the jobs that are cleared, and halve each part that fails."""
    now, prints = snapshot.time, {job_id: _fingerprint(job) for job_id, job in suspects.items()}
    # A job is left out for as long as one that it waits for is, so it must be tried after that one.
    ordered = [job.id for job in (*dependencies_first(list(suspects.values())), *suspects.values())]
    followers = [job_id for job_id in dict.fromkeys(ordered) if suspects[job_id].after]
    others = [job_id for job_id, job in suspects.items() if not job.after]
    parts = [followers, [i for i in others if i in known], [i for i in others if i not in known]]
    absent, found, alike, trials = {*suspects, *known}, dict[str, SetAside](), Counter[int](), 0

    def blame(job_id: str, error: str) -> None:
        failures = known[job_id].failures + 1 if job_id in known else 1
        pause = pause_after(failures, FIRST_PAUSE, LONGEST_PAUSE)
        found[job_id] = SetAside(prints[job_id], error, now + pause, failures)

    while parts:
        if not (part := [job_id for job_id in parts.pop() if job_id not in found]):
            continue
        trials += 1
        if (error := _error_of(trial, without_jobs(snapshot, absent.difference(part)))) is None:
            absent.difference_update(part)
        elif len(part) == 1:
            blame(part[0], error)
            alike[guilty := prints[part[0]]] += 1
            for job_id in suspects if alike[guilty] == ENOUGH_ALIKE else ():
                if job_id in absent and prints[job_id] == guilty:
                    blame(job_id, error)
        elif trials < MOST_TRIALS:
            parts += [part[len(part) // 2 :], part[: len(part) // 2]]
        else:
            found |= {job_id: SetAside(prints[job_id], error, now + MINUTE, 0) for job_id in part}
    return found


def _error_of(trial: Callable[[Snapshot], object], snapshot: Snapshot) -> str | None:
    try:
        trial(snapshot)
    except SYSTEM_ERRORS:
        raise
    except Exception as error:
        return f"{error!r:.200}"
    return None


def _fingerprint(job: JobSpec) -> int:
    """It is the same in every process, and for jobs that differ only in their ids."""
    return zlib.crc32(repr(replace(job, id="")).encode())
