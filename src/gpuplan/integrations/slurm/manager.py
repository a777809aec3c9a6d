"""Slurm as a `ClusterManager`, and what `gpuplan init` discovers on it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from gpuplan.config.connections import SlurmSettings
from gpuplan.config.settings import Settings
from gpuplan.integrations.interface import CheckResult, Discovery, FoundNode, ReleaseResult, SteeringResult
from gpuplan.integrations.slurm import checks, closures
from gpuplan.integrations.slurm.actions import (
    Goal,
    Step,
    handed_back,
    reach_goals,
    run_steps,
    started_on,
    tidied,
    withdrawn,
)
from gpuplan.integrations.slurm.causes import OF_THE_NODES, will_last
from gpuplan.integrations.slurm.commands import SlurmCommands
from gpuplan.integrations.slurm.explanations import steps_to_explain, to_explain
from gpuplan.integrations.slurm.history import FirstSubmits, ended_since
from gpuplan.integrations.slurm.holds import HoldChanges, hold_changes
from gpuplan.integrations.slurm.jobs import SlurmJob, tasks_of
from gpuplan.integrations.slurm.nodes import SlurmNode
from gpuplan.integrations.slurm.notation import expand_hostlist, family_of
from gpuplan.integrations.slurm.priority import Ranker, credit_age
from gpuplan.integrations.slurm.reading import Reader, Reading
from gpuplan.integrations.slurm.snapshot import SlurmSnapshotBuilder
from gpuplan.integrations.slurm.stops import begin_stop, goals_of_stops
from gpuplan.model.cluster import Maintenance
from gpuplan.model.errors import OutageError
from gpuplan.model.gpu_units import card_in, machine_of
from gpuplan.model.jobs import Attempt
from gpuplan.model.snapshot import Action, Refusal, ScaleService, Snapshot, StartJob, StopJob, WithdrawJob
from gpuplan.model.units import MINUTE, Instant

REFRESH_EXPLANATIONS_EVERY = 5 * MINUTE


class Slurm:
    """The `ClusterManager` of the pools that Slurm runs."""

    def __init__(self, settings: Settings, read_only: bool = False) -> None:
        self._settings, self._connection = settings, settings.slurm or SlurmSettings()
        self._commands, self._read_only = SlurmCommands(self._connection), read_only
        self._reader, self._ranker = Reader(settings, self._commands), Ranker(self._commands)
        self._first_submits = FirstSubmits(self._commands)
        self._seen: tuple[Reading, HoldChanges, Instant] | None = None
        self._kept: set[str] = set()
        self._refused_on = defaultdict[str, set[str]](set)
        self._explanations_due = -math.inf

    def observe(self, now: Instant) -> Snapshot:
        """Take a snapshot. Unless it is read-only, it first carries on the starts and stops under way."""
        reading = self._reader.read()
        if not self._read_only:
            reading = self._carried_on(reading, now)
        return self._snapshot(reading, now)

    def observe_if_closed(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> Snapshot:
        reading = self._reader.read()
        machines = {node.name for node in reading.nodes}
        reservations = closures.as_if_closed(reading.reservations, machines, wanted, withdrawn)
        return self._snapshot(replace(reading, reservations=reservations), now)

    def close_nodes(
        self, wanted: Sequence[Maintenance], withdrawn: Sequence[Maintenance], now: Instant
    ) -> None:
        closures.close_nodes(self._commands, wanted, withdrawn, now)
        self._reader.forget_nodes()

    def ended_since(self, since: Instant, until: Instant = math.inf) -> Sequence[Attempt]:
        return ended_since(self._commands, self._settings, since, until)

    def apply(self, actions: Sequence[Action]) -> Sequence[Refusal]:
        refusals = [Refusal(a, "Slurm has nothing to scale.") for a in actions if isinstance(a, ScaleService)]
        # GPUs are given up before any are taken.
        if stops := [a for a in actions if isinstance(a, StopJob | WithdrawJob)]:
            refusals += self._change_jobs(stops, self._reader.jobs()[0])
        if starts := [a for a in actions if isinstance(a, StartJob)]:
            jobs = self._reader.recent_jobs({family_of(start.job_id) for start in starts})
            refusals += self._change_jobs(starts, jobs, last=("release",))
        return refusals

    def steer(
        self, order: Sequence[str], explain: Callable[[str], str], kept: Collection[str] = ()
    ) -> SteeringResult:
        if not self._seen:
            return SteeringResult()
        reading, changes, now = self._seen
        if (families := {family_of(job_id) for job_id in kept}) != self._kept:
            self._kept = families
            changes = hold_changes(self._settings, reading.jobs, reading.nodes, now, families)
        goals = {**changes.to_slurm, **changes.to_gpuplan}
        jobs = self._reader.jobs()[0] if goals else []
        failures = reach_goals(self._commands, jobs, goals)
        released = [job for job in jobs if job.id in changes.to_slurm and job.id not in failures]
        credit_age(self._commands, reading.site, released, time.time())
        done = {job_id: "leave" if job_id in changes.to_slurm else "hold" for job_id in goals}
        if queues := self._settings.ranked_queues:
            changed, refused = self._ranker.rank(queues, order, reading.jobs, reading.nodes)
            done, failures = done | dict.fromkeys(changed, "rank"), failures | refused
        self._explain(reading.jobs, explain)
        # Slurm shows the factor of a new array, or a released job, once its scheduler has seen it.
        is_unseen = any(
            job.is_only_for(queues)
            and job.is_waiting
            and job.priority
            and not job.eligible
            and job.reason == "None"
            for job in reading.jobs
        )
        done = {job_id: what for job_id, what in done.items() if job_id not in failures}
        return SteeringResult(done, _sentences(failures), is_unseen)

    def release(self) -> ReleaseResult:
        jobs, unreadable = self._reader.jobs()
        applied, site = self._settings.applied_queues, self._reader.site()
        ours = [job for job in jobs if (job.notes.pin or job.is_in(applied)) and not _is_handed_back(job)]
        goals = {job.id: handed_back for job in sorted(ours, key=lambda job: (job.submitted, job.number))}
        failures = reach_goals(self._commands, jobs, goals)
        released = [job for job in ours if job.id not in failures and _waits_after_release(job)]
        done = [f"Job {job.id} is back in Slurm's hands." for job in released]
        failed = [f"Job {job_id} could not be released: {why}." for job_id, why in failures.items()]
        try:
            if applied and site.has_multifactor_priority:
                # A raised job may have moved to any partition.
                suspects = [job for job in jobs if self._settings.ranked_queues or job.is_in(applied)]
                lowered, failures = self._ranker.restore(applied, suspects)
                done += [f"Job {job_id} has its own priority back." for job_id in lowered]
                failed += [
                    f"Job {job_id} keeps a raised priority: {why}." for job_id, why in failures.items()
                ]
                credit_age(self._commands, site, released, time.time())
        except OutageError as error:
            failed.append(f"Jobs' priorities could not be put right. {error}")
        return ReleaseResult(done, [*failed, *unreadable])

    def check(self) -> list[CheckResult]:
        return list(checks.check(self._commands, self._settings))

    def _snapshot(self, reading: Reading, now: Instant) -> Snapshot:
        changes = hold_changes(self._settings, reading.jobs, reading.nodes, now, self._kept)
        self._seen = reading, changes, now
        snapshot = SlurmSnapshotBuilder(
            self._settings,
            now,
            reading.nodes,
            self._first_submits.restored(reading.jobs),
            reading.reservations,
            reading.site,
            reading.limits,
            {job.number for job in reading.jobs if job.id in changes.to_slurm},
            self._refused_on,
        ).snapshot()
        self._note_refusals(reading.jobs, snapshot)
        return replace(snapshot, warnings=(*reading.warnings, *changes.warnings, *snapshot.warnings))

    def _carried_on(self, reading: Reading, now: Instant) -> Reading:
        """Give the jobs that have started their own comments back, and take each stop a step further."""
        ours = self._held_queues_jobs(reading.jobs)
        run_steps(self._commands, {job.id: step for job in ours if (step := tidied(job))})
        working = {node.name for node in reading.nodes if node.state == "up"}
        if not (goals := goals_of_stops(ours, working, now, self._connection.start_grace_seconds)):
            return reading
        failures = reach_goals(self._commands, reading.jobs, goals)
        reading = self._reader.read()
        return replace(reading, warnings=[*reading.warnings, *_sentences(failures)])

    def _change_jobs(
        self, actions: Sequence[StartJob | StopJob | WithdrawJob], jobs: Sequence[SlurmJob], last: Step = ()
    ) -> list[Refusal]:
        ours = {task.id: task for job in self._held_queues_jobs(jobs) for task in tasks_of(job)}
        goals: dict[str, Goal] = {}
        failures: dict[str, str] = {}
        for action in actions:
            if (job := ours.get(action.job_id)) is None:
                failures[action.job_id] = "it is in no partition that gpuplan holds now"
            elif not isinstance(action, StopJob):
                goals[job.id] = (
                    started_on(list(map(machine_of, action.nodes)))
                    if isinstance(action, StartJob)
                    else withdrawn
                )
            elif failure := begin_stop(self._commands, job, self._connection.max_notice_seconds):
                failures[job.id] = failure
        failures |= reach_goals(self._commands, ours.values(), goals, last)
        return [Refusal(a, f"Job {a.job_id}: {failures[a.job_id]}.") for a in actions if a.job_id in failures]

    def _explain(self, seen: Sequence[SlurmJob], explain: Callable[[str], str]) -> None:
        """The jobs are read again first, since a note is written together with the owner's comment."""
        is_due = time.monotonic() >= self._explanations_due
        if to_explain(self._held_queues_jobs(seen), is_due):
            jobs = to_explain(self._held_queues_jobs(self._reader.jobs()[0]), is_due)
            run_steps(self._commands, steps_to_explain(jobs, explain))
        if is_due:
            self._explanations_due = time.monotonic() + REFRESH_EXPLANATIONS_EVERY

    def _note_refusals(self, jobs: Sequence[SlurmJob], snapshot: Snapshot) -> None:
        """Where Slurm finds no room that the plan can see, the job and its array try other nodes next.

        Any other lasting refusal may come from a limit that is newer than the last reading.
        """
        for job in jobs:
            if job.id in snapshot.stuck and job.reason in OF_THE_NODES:
                self._refused_on[job.family].update(expand_hostlist(job.required))
            elif job.id in snapshot.stuck and will_last(job.reason):
                self._reader.forget_site()
        for family in self._refused_on.keys() - {job.family for job in jobs}:
            del self._refused_on[family]

    def _held_queues_jobs(self, jobs: Sequence[SlurmJob]) -> list[SlurmJob]:
        queues = self._settings.held_queues
        return [job for job in jobs if job.is_in(queues)]


def _is_handed_back(job: SlurmJob) -> bool:
    try:
        return not handed_back(job)
    except OutageError:  # It is reported when it is tried.
        return False


def _waits_after_release(job: SlurmJob) -> bool:
    """The others only have their comments or node lists put back."""
    return job.is_being_stopped or (job.is_waiting and not job.is_held_by_others)


def _sentences(failures: Mapping[str, str]) -> list[str]:
    return [f"Job {job_id}: {why}." for job_id, why in failures.items()]


def discover_slurm(settings: SlurmSettings) -> Discovery:
    commands = SlurmCommands(settings)
    nodes = [node for node in commands.nodes() if node.gpus]
    cards = {node.name: node for node in reversed(nodes) if not node.unit.sharing}
    try:
        accounts = set(commands.names("account", "format=Account"))
    except OutageError:
        accounts = {job.account for job in commands.jobs()[0]}
    return Discovery(
        [_found(node, cards[node.name]) for node in nodes if node.name in cards],
        queues=sorted({partition for node in nodes for partition in node.partitions}),
        owners=sorted(accounts - {"", "root"}),
    )


def _found(node: SlurmNode, cards: SlurmNode) -> FoundNode:
    """`cards` are the GPUs that any shards are parts of."""
    found = FoundNode(node.name, node.gpus, node.gpu_type, node.cpus, node.memory_gb, node.unit)
    if not node.unit.sharing:
        return found
    share = min(cards.gpus * (cards.unit.share or 1) / node.gpus, 1)
    return replace(found, gpu_type=card_in(cards.gpu_type), resource=node.unit.sharing, share=share)
