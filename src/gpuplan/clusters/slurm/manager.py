"""Slurm as a manager of pools."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.clusters.discovery import Discovery, Finding, FoundNode
from gpuplan.clusters.protocol import Released
from gpuplan.clusters.slurm import checks, ended, steering
from gpuplan.clusters.slurm.commands import Commands
from gpuplan.clusters.slurm.jobs import Job, tasks_of
from gpuplan.clusters.slurm.survey import Survey
from gpuplan.config.settings import Settings
from gpuplan.config.slurm import SlurmSettings
from gpuplan.domain.errors import OutageError
from gpuplan.domain.snapshot import Action, Refusal, ScaleService, Snapshot, StartJob, StopJob, WithdrawJob
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import Attempt


class Slurm:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._commands = settings, Commands(settings.slurm or SlurmSettings())
        self._applied = {queue.name for queue in settings.queues if queue.apply}
        self._submitted: dict[str, Instant] = {}  # Only saves asking the accounting again.

    def observe(self, now: Instant) -> Snapshot:
        hosts, (jobs, unreadable) = self._commands.hosts(), self._commands.jobs()
        tasks = self._as_first_submitted([task for job in jobs for task in tasks_of(job)])
        snapshot = Survey(self._settings, now, hosts, tasks, self._commands.reservations()).snapshot()
        return replace(snapshot, warnings=(*unreadable, *snapshot.warnings))

    def ended_since(self, since: Instant) -> Sequence[Attempt]:
        return ended.ended_since(self._commands, self._settings, since)

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        refusals = [Refusal(a, "Slurm has nothing to scale.") for a in actions if isinstance(a, ScaleService)]
        # GPUs are given up before any are taken.
        refusals += self._steer([a for a in actions if isinstance(a, StopJob | WithdrawJob)])
        return refusals + self._steer([a for a in actions if isinstance(a, StartJob)])

    def release(self) -> Released:
        jobs, unreadable = self._commands.jobs()
        ours = [job for job in jobs if (job.mark or self._is_applied(job)) and steering.handed_back(job)]
        goals = {
            job.id: steering.handed_back for job in sorted(ours, key=lambda job: (job.submitted, job.number))
        }
        failures = steering.steer(self._commands, jobs, goals)
        return Released(
            [f"Job {job_id} is back in Slurm's hands." for job_id in goals if job_id not in failures],
            [
                *(f"Job {job_id} could not be released: {why}." for job_id, why in failures.items()),
                *unreadable,
            ],
        )

    def check(self) -> list[Finding]:
        return list(checks.check(self._commands, self._settings))

    def _steer(self, actions: Sequence[StartJob | StopJob | WithdrawJob]) -> list[Refusal]:
        jobs = self._commands.jobs()[0] if actions else []
        ours = {task.id for job in jobs if self._is_applied(job) for task in tasks_of(job)}
        goals = {action.job_id: _goal(action) for action in actions if action.job_id in ours}
        failures = {a.job_id: "it is in no applied partition now" for a in actions if a.job_id not in ours}
        failures |= steering.steer(self._commands, jobs, goals)
        return [Refusal(a, f"Job {a.job_id}: {failures[a.job_id]}.") for a in actions if a.job_id in failures]

    def _is_applied(self, job: Job) -> bool:
        return not self._applied.isdisjoint(job.partitions)

    def _as_first_submitted(self, jobs: list[Job]) -> list[Job]:
        """A requeue resets a job's submit time, by which the history knows it."""
        known = self._submitted
        unknown = {job.id for job in jobs if job.attempt and job.id not in known}
        with contextlib.suppress(OutageError):
            earlier = ended.attempts_of(self._commands, unknown)
            known |= {record.id: record.submitted for record, _ in earlier if record.submitted}
        jobs = [
            replace(job, submitted=known.get(job.id, job.submitted)) if job.attempt else job for job in jobs
        ]
        self._submitted = {job.id: job.submitted for job in jobs}
        return jobs


def _goal(action: Action) -> steering.Goal:
    if isinstance(action, StartJob):
        return steering.started_on(action.nodes)
    return steering.stopped if isinstance(action, StopJob) else steering.withdrawn


def discover(settings: SlurmSettings) -> Discovery:
    commands = Commands(settings)
    hosts = [host for host in commands.hosts() if host.gpus]
    try:
        accounts = set(commands.names("account", "format=Account"))
    except OutageError:
        accounts = {job.account for job in commands.jobs()[0]}
    return Discovery(
        [FoundNode(host.name, host.gpus, host.gpu_type, host.cpus, host.memory_gb) for host in hosts],
        queues=sorted({partition for host in hosts for partition in host.partitions}),
        owners=sorted(accounts - {"", "root"}),
    )
