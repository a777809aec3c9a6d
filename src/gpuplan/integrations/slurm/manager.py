"""Slurm as a `ClusterManager`, and what `gpuplan init` discovers on it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.config.connections import SlurmSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult, Discovery, FoundNode, ReleaseResult
from gpuplan.integrations.slurm import checks
from gpuplan.integrations.slurm.actions import Goal, handed_back, reach_goals, started_on, withdrawn
from gpuplan.integrations.slurm.commands import SlurmCommands, SlurmJob, tasks_of
from gpuplan.integrations.slurm.history import FirstSubmits, ended_since
from gpuplan.integrations.slurm.snapshot import SlurmSnapshotBuilder
from gpuplan.integrations.slurm.stops import begin_stop, goals_of_stops
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Action, Refusal, ScaleService, Snapshot, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import Instant


class Slurm:
    """The `ClusterManager` of the pools that Slurm runs."""

    def __init__(self, settings: Settings, read_only: bool = False) -> None:
        self._settings, self._own = settings, settings.slurm or SlurmSettings()
        self._commands = SlurmCommands(self._own)
        self._applied, self._read_only = settings.applied_queues, read_only
        self._first_submits = FirstSubmits(self._commands)

    def observe(self, now: Instant) -> Snapshot:
        """Take a snapshot. Unless it is read-only, it first carries on the stops that it has begun."""
        nodes, (jobs, warnings) = self._commands.nodes(), self._commands.jobs()
        working = {node.name for node in nodes if node.state == "up"}
        ours = [] if self._read_only else list(filter(self._is_applied, jobs))
        if goals := goals_of_stops(ours, working, now, self._own.start_grace_seconds):
            failures = reach_goals(self._commands, jobs, goals)
            jobs, warnings = self._commands.jobs()
            warnings += [f"Job {job_id}: {why}." for job_id, why in failures.items()]
        tasks = self._first_submits.restored([task for job in jobs for task in tasks_of(job)])
        reservations = self._commands.reservations()
        snapshot = SlurmSnapshotBuilder(self._settings, now, nodes, tasks, reservations).snapshot()
        return replace(snapshot, warnings=(*warnings, *snapshot.warnings))

    def ended_since(self, since: Instant, until: Instant = math.inf) -> Sequence[Attempt]:
        return ended_since(self._commands, self._settings, since, until)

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
