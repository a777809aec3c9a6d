"""Storing what has happened on a cluster in its history."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd
from sqlalchemy.exc import DataError, DBAPIError, IntegrityError

from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table
from gpuplan.integrations.interface import ClusterRecords
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal
from gpuplan.storage.pod_memory import PodMemory

# A cycle that stores its intent waits for one such transaction at most.
ATTEMPTS_AT_ONCE = 2000


def store_observed(history: History, records: ClusterRecords, snapshot: Snapshot) -> list[str]:
    """Store the records that came with a snapshot, and remember its jobs' pods. It returns the warnings."""
    pods = PodMemory(Journal(history.engine))
    ended = pods.completed(records.ended, snapshot.time)
    pods.note(snapshot, records.ended)
    return store_records(history, replace(records, ended=ended), snapshot.time)


def store_vanished(
    history: History, attempts: Sequence[Attempt], now: Instant, waiting: Sequence[JobSpec] = ()
) -> None:
    """Store a guess at how these attempts ended, and those of jobs that went while `waiting` for a retry.

    It never replaces a record.
    """
    if attempts or waiting:
        pods = PodMemory(Journal(history.engine))
        earlier = [replace(attempt, outcome="cancelled") for attempt in pods.interrupted(waiting)]
        store_attempts(history.add_unrecorded_jobs, [*pods.completed(attempts, now), *earlier], now)


def store_records(history: History, records: ClusterRecords, now: Instant) -> list[str]:
    """Store the records and then their marks, and return the warnings."""
    warnings = store_attempts(history.add_jobs, records.ended, now)
    if records.demand:
        history.add_demand(demand_table(records.demand))
    if records.marks:
        Journal(history.engine).update("marks", records.marks)
    return [*records.warnings, *warnings]


def store_attempts(
    add: Callable[[pd.DataFrame], int], attempts: Sequence[Attempt], now: Instant
) -> list[str]:
    """Store the attempts with `add`. One that cannot be stored is left out, and a warning is returned."""
    try:
        for first in range(0, len(attempts), ATTEMPTS_AT_ONCE):
            add(job_table(attempts[first : first + ATTEMPTS_AT_ONCE], (), now))
    except Exception as error:
        if isinstance(error, OSError | DBAPIError) and not isinstance(error, DataError | IntegrityError):
            raise
        if half := len(attempts) // 2:
            return store_attempts(add, attempts[:half], now) + store_attempts(add, attempts[half:], now)
        return [
            f"Job {attempts[0].job.id} is left out of the history, which cannot hold it ({error!r:.200})."
        ]
    return []
