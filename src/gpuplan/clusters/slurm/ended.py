"""Finished attempts, from Slurm's accounting."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence

from gpuplan.clusters.slurm.commands import Commands
from gpuplan.config.settings import Settings
from gpuplan.domain.units import HOUR, Instant
from gpuplan.domain.workloads import Attempt
from gpuplan.history.siting import Siting
from gpuplan.history.slurm.accounting import attempts
from gpuplan.history.slurm.records import Record
from gpuplan.history.slurm.submissions import attempt_of

IDS_IN_A_QUERY = 2000

log = logging.getLogger(__name__)


def ended_since(commands: Commands, settings: Settings, since: Instant) -> list[Attempt]:
    """A relative start needs no time zone."""
    seconds = math.ceil(max(0.0, time.time() - max(since, 24 * HOUR)))
    recent = commands.accounting(f"--starttime=now-{seconds}", "--endtime=now")
    for fault in recent.faults:
        log.warning("sacct, line %d: %s.", *fault)
    ids = [record.id for record in recent.records if record.gpus and record.started and record.ended]
    siting = Siting(settings, "slurm")
    return [
        attempt
        for record, number in attempts_of(commands, ids)
        if (record.ended or 0) >= since and (attempt := _attempt(record, number, siting, settings))
    ]


def attempts_of(commands: Commands, ids: Iterable[str]) -> Iterator[tuple[Record, int]]:
    """All the attempts of these jobs, however long ago. Parts are asked for by their whole job."""
    wholes: Sequence[str] = sorted({job_id.replace("+", "_").partition("_")[0] for job_id in ids})
    for first in range(0, len(wholes), IDS_IN_A_QUERY):
        chosen = ",".join(wholes[first : first + IDS_IN_A_QUERY])
        yield from attempts(commands.accounting(f"--jobs={chosen}").records)


def _attempt(record: Record, number: int, siting: Siting, settings: Settings) -> Attempt | None:
    # For a few seconds, a short job's record may lack its partition and name. A later read finds them.
    if not (record.gpus and record.submitted and record.started and record.ended and record.partition):
        return None
    attempt = attempt_of(record, number, siting, settings)
    return attempt if attempt.job.pools else None
