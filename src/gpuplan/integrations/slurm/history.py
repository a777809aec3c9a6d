"""What has happened to jobs, from Slurm's accounting."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.commands import SlurmCommands, SlurmJob
from gpuplan.integrations.slurm.sacct_records import SacctRecord, attempt_of, attempts
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import Attempt
from gpuplan.model.units import HOUR, Instant

IDS_IN_A_QUERY = 2000

log = logging.getLogger(__name__)


def ended_since(commands: SlurmCommands, settings: Settings, since: Instant) -> list[Attempt]:
    """The attempts that have ended since then, from Slurm's accounting."""
    # A relative start needs no time zone.
    seconds = math.ceil(max(0.0, time.time() - max(since, 24 * HOUR)))
    recent = commands.accounting(f"--starttime=now-{seconds}", "--endtime=now")
    for fault in recent.faults:
        log.warning("sacct, line %d: %s.", *fault)
    ids = [record.id for record in recent.records if record.gpus and record.started and record.ended]
    node_pools, ended = NodePools(settings, "slurm"), []
    for record, number in _attempts_of(commands, ids):
        # For a few seconds, a short job's record may lack its partition and name. A later read finds them.
        is_whole = record.gpus and record.submitted and record.started and record.partition
        if is_whole and record.ended and record.ended >= since:
            ended.append(attempt_of(record, number, node_pools, settings))
    return [attempt for attempt in ended if attempt.job.pools]


def _attempts_of(commands: SlurmCommands, ids: Iterable[str]) -> Iterator[tuple[SacctRecord, int]]:
    """All the attempts of these jobs, however long ago. A task or a component is asked for by its parent."""
    parents: Sequence[str] = sorted({job_id.replace("+", "_").partition("_")[0] for job_id in ids})
    for first in range(0, len(parents), IDS_IN_A_QUERY):
        chosen = ",".join(parents[first : first + IDS_IN_A_QUERY])
        yield from attempts(commands.accounting(f"--jobs={chosen}").records)


class FirstSubmits:
    """The times at which jobs were first submitted. A requeue resets them."""

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        self._submitted: dict[str, Instant] = {}  # Only saves asking the accounting again.

    def restored(self, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """The jobs with those times, by which the history knows them."""
        known = self._submitted
        unknown = {job.id for job in jobs if job.attempt and job.id not in known}
        with contextlib.suppress(OutageError):
            earlier = _attempts_of(self._commands, unknown)
            known |= {record.id: record.submitted for record, _ in earlier if record.submitted}
        jobs = [
            replace(job, submitted=known.get(job.id, job.submitted)) if job.attempt else job for job in jobs
        ]
        self._submitted = {job.id: job.submitted for job in jobs}
        return jobs
