"""What has happened to jobs, from Slurm's accounting."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from threading import Thread

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.sacct_records import SacctRecord, attempt_of, attempts
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import Attempt
from gpuplan.model.units import HOUR, MINUTE, Instant

IDS_IN_A_QUERY = 2000
# A snapshot waits this long for the accounting, once. A later snapshot has the answer.
PATIENCE_SECONDS = 2.0
ASK_AGAIN_SECONDS = MINUTE

log = logging.getLogger(__name__)


def ended_since(
    commands: SlurmCommands, settings: Settings, since: Instant, until: Instant = math.inf
) -> list[Attempt]:
    """The attempts that ended in that span, from Slurm's accounting."""
    window = commands.accounting(f"--starttime={_relative(since)}", f"--endtime={_relative(until + 1)}")
    for fault in window.faults:
        log.warning("sacct, line %d: %s.", *fault)

    node_pools, ended = NodePools(settings, "slurm"), []

    def is_wanted(record: SacctRecord) -> bool:
        has_ended = record.started and record.ended and since <= record.ended <= until
        return bool(has_ended and record.counts_in(node_pools))

    for record, number in _attempts_of(commands, (record.id for record in filter(is_wanted, window.records))):
        # For a few seconds, a short job's record may lack its partition and name. A later read finds them.
        if is_wanted(record) and record.submitted and record.partition:
            try:
                ended.append(attempt_of(record, number, node_pools, settings))
            except Exception as error:  # One job must not keep the others out of the history.
                log.warning("Job %s is left out of the history: %r.", record.id, error)
    return [attempt for attempt in ended if attempt.job.pools]


def _relative(instant: Instant) -> str:
    """A time as sacct reads it in any time zone."""
    return f"now-{math.ceil(max(0.0, time.time() - max(instant, 24 * HOUR)))}"


def _attempts_of(commands: SlurmCommands, ids: Iterable[str]) -> Iterator[tuple[SacctRecord, int]]:
    """All the attempts of these jobs, however long ago.

    A component is asked for by its parent. A task is not, since that would return the whole array.
    """
    asked = sorted({job_id.partition("+")[0] for job_id in ids})
    for first in range(0, len(asked), IDS_IN_A_QUERY):
        chosen = set(asked[first : first + IDS_IN_A_QUERY])
        records = commands.accounting(f"--jobs={','.join(sorted(chosen))}").records
        yield from attempts(record for record in records if record.id.partition("+")[0] in chosen)


class FirstSubmits:
    """The times at which jobs were first submitted. A requeue resets them.

    It asks the accounting only about requeued jobs that it did not see before, and in a thread.
    """

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        self._known: dict[str, Instant] = {}
        self._answers: dict[str, Instant] = {}
        self._asking: Thread | None = None
        self._due = -math.inf

    def restored(self, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """The jobs with those times, by which the history knows them. One that is not known yet stays."""
        known = self._answers | self._known
        if unknown := {job.id: job.submitted for job in jobs if job.attempt and job.id not in known}:
            self._ask(unknown)
            known = self._answers | self._known
        self._known = {
            job.id: known[job.id] if job.attempt else job.submitted
            for job in jobs
            if job.id in known or not job.attempt
        }
        return [
            replace(job, submitted=known[job.id]) if job.attempt and job.id in known else job for job in jobs
        ]

    def _ask(self, unknown: Mapping[str, Instant]) -> None:
        def ask() -> None:
            try:
                earlier = _attempts_of(self._commands, unknown)
                self._answers = {**unknown, **{r.id: r.submitted for r, _ in earlier if r.submitted}}
            except OutageError:
                self._due = time.monotonic() + ASK_AGAIN_SECONDS

        if time.monotonic() >= self._due and not (self._asking and self._asking.is_alive()):
            is_first, self._asking = self._asking is None, Thread(target=ask, daemon=True)
            self._asking.start()
            self._asking.join(PATIENCE_SECONDS if is_first else 0)
