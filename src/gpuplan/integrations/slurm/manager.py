"""Slurm as a `ClusterManager`, and what `gpuplan init` discovers on it."""

import contextlib
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gpuplan.config.connections import SlurmSettings
from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult, Discovery, FoundNode, ReleaseResult
from gpuplan.integrations.slurm import checks
from gpuplan.integrations.slurm.actions import Goal, handed_back, reach_goals, started_on, withdrawn
from gpuplan.integrations.slurm.commands import SlurmCommands, SlurmJob, tasks_of
from gpuplan.integrations.slurm.sacct_records import SacctRecord, attempt_of, attempts
from gpuplan.integrations.slurm.snapshot import SlurmSnapshotBuilder
from gpuplan.integrations.slurm.stops import begin_stop, goals_of_stops
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Action, Refusal, ScaleService, Snapshot, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import HOUR, Instant

IDS_IN_A_QUERY = 2000

log = logging.getLogger(__name__)


class Slurm:
    """The `ClusterManager` of the pools that Slurm runs."""

    def __init__(self, settings: Settings, read_only: bool = False) -> None:
        self._settings, self._own = settings, settings.slurm or SlurmSettings()
        self._commands = SlurmCommands(self._own)
        self._applied, self._read_only = settings.applied_queues, read_only
        self._submitted: dict[str, Instant] = {}  # Only saves asking the accounting again.

    def observe(self, now: Instant) -> Snapshot:
        """Take a snapshot. Unless it is read-only, it first carries on the stops that it has begun."""
        nodes, (jobs, warnings) = self._commands.nodes(), self._commands.jobs()
        working = {node.name for node in nodes if node.state == "up"}
        ours = [] if self._read_only else list(filter(self._is_applied, jobs))
        if goals := goals_of_stops(ours, working, now, self._own.start_grace_seconds):
            failures = reach_goals(self._commands, jobs, goals)
            jobs, warnings = self._commands.jobs()
            warnings += [f"Job {job_id}: {why}." for job_id, why in failures.items()]
        tasks = self._as_first_submitted([task for job in jobs for task in tasks_of(job)])
        reservations = self._commands.reservations()
        snapshot = SlurmSnapshotBuilder(self._settings, now, nodes, tasks, reservations).snapshot()
        return replace(snapshot, warnings=(*warnings, *snapshot.warnings))

    def ended_since(self, since: Instant) -> Sequence[Attempt]:
        return ended_since(self._commands, self._settings, since)

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        refusals = [Refusal(a, "Slurm has nothing to scale.") for a in actions if isinstance(a, ScaleService)]
        # GPUs are given up before any are taken.
        refusals += self._change_jobs([a for a in actions if isinstance(a, StopJob | WithdrawJob)])
        return refusals + self._change_jobs([a for a in actions if isinstance(a, StartJob)])

    def release(self) -> ReleaseResult:
        jobs, unreadable = self._commands.jobs()
        ours = [job for job in jobs if (job.pin_note or self._is_applied(job)) and handed_back(job)]
        goals = {job.id: handed_back for job in sorted(ours, key=lambda job: (job.submitted, job.number))}
        failures = reach_goals(self._commands, jobs, goals)
        done = [f"Job {job_id} is back in Slurm's hands." for job_id in goals if job_id not in failures]
        failed = [f"Job {job_id} could not be released: {why}." for job_id, why in failures.items()]
        return ReleaseResult(done, [*failed, *unreadable])

    def check(self) -> list[CheckResult]:
        return list(checks.check(self._commands, self._settings))

    def _change_jobs(self, actions: Sequence[StartJob | StopJob | WithdrawJob]) -> list[Refusal]:
        jobs = self._commands.jobs()[0] if actions else []
        ours = {task.id: task for job in jobs if self._is_applied(job) for task in tasks_of(job)}
        goals: dict[str, Goal] = {}
        failures: dict[str, str] = {}
        for action in actions:
            if (job := ours.get(action.job_id)) is None:
                failures[action.job_id] = "it is in no applied partition now"
            elif not isinstance(action, StopJob):
                goals[job.id] = started_on(action.nodes) if isinstance(action, StartJob) else withdrawn
            elif failure := begin_stop(self._commands, job, self._own.max_notice_seconds):
                failures[job.id] = failure
        failures |= reach_goals(self._commands, jobs, goals)
        return [Refusal(a, f"Job {a.job_id}: {failures[a.job_id]}.") for a in actions if a.job_id in failures]

    def _is_applied(self, job: SlurmJob) -> bool:
        return not self._applied.isdisjoint(job.partitions)

    def _as_first_submitted(self, jobs: list[SlurmJob]) -> list[SlurmJob]:
        """A requeue resets a job's submit time, by which the history knows it."""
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


def discover_slurm(settings: SlurmSettings) -> Discovery:
    commands = SlurmCommands(settings)
    nodes = [node for node in commands.nodes() if node.gpus]
    try:
        accounts = set(commands.names("account", "format=Account"))
    except OutageError:
        accounts = {job.account for job in commands.jobs()[0]}
    return Discovery(
        [FoundNode(node.name, node.gpus, node.gpu_type, node.cpus, node.memory_gb) for node in nodes],
        queues=sorted({partition for node in nodes for partition in node.partitions}),
        owners=sorted(accounts - {"", "root"}),
    )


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
