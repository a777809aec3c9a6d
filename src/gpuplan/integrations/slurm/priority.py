"""Reading and setting jobs' SiteFactors: to follow the plan's order, and to make up for a hold."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from gpuplan.integrations.slurm.commands import CommandRefusedError, SlurmCommands
from gpuplan.integrations.slurm.fit import rivals_of
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.levels import MOST_PRIORITY, Factor, levels_for
from gpuplan.integrations.slurm.nodes import SlurmNode
from gpuplan.integrations.slurm.notation import tasks_in
from gpuplan.integrations.slurm.site import Site
from gpuplan.model.units import Instant

FACTOR_SHOWS_WITHIN_SECONDS = 4


class Ranker:
    """Raises and restores waiting jobs' factors. Each method returns the ids changed, and the failures."""

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        # Slurm stops showing the factor of a job that is held or put off.
        self._raised: dict[int, Factor] = {}

    def rank(
        self,
        queues: Collection[str],
        order: Sequence[str],
        jobs: Sequence[SlurmJob],
        nodes: Sequence[SlurmNode],
    ) -> tuple[list[str], dict[str, str]]:
        """Raise the factors so that Slurm follows `order`.

        An array's waiting tasks have one factor, and so take the place of the first of them. A job has one
        factor in all its partitions too, so it is raised only while they are all ranked.
        """
        waiting = [
            job for job in jobs if job.is_waiting and (job.is_in(queues) or job.number in self._raised)
        ]
        if len(waiting) < 2 and not any(map(self._may_be_raised, waiting)):
            return [], {}
        by_task = {task: job for job in waiting if job.is_only_for(queues) for task in tasks_in(job.id)}
        ordered = list({job.number: job for task in order if (job := by_task.get(task))}.values())
        factors = read_factors(self._commands)
        return self._set(waiting, factors, levels_for(ordered, rivals_of(queues, jobs, nodes), factors))

    def restore(self, queues: Collection[str], jobs: Sequence[SlurmJob]) -> tuple[list[str], dict[str, str]]:
        """Give the waiting jobs their own factors back.

        Slurm hides the factor of a job that is running, held or put off. So one that is put off is named as a
        failure, a held one is not seen, and one that has started keeps its factor if it is requeued later.
        """
        if not (raised := [job for job in jobs if job.is_waiting and self._may_be_raised(job)]):
            return [], {}
        factors = read_factors(self._commands)
        unseen = [
            job.id
            for job in raised
            if job.is_in(queues) and job.number not in factors and job.eligible > time.time()
        ]
        lowered, failures = self._set(raised, factors, {})
        return lowered, failures | dict.fromkeys(
            unseen, "it is to begin later, so Slurm hides its SiteFactor"
        )

    def _may_be_raised(self, job: SlurmJob) -> bool:
        return job.number in self._raised or (job.priority or 0) > MOST_PRIORITY

    def _set(
        self, jobs: Sequence[SlurmJob], factors: Mapping[int, Factor], levels: Mapping[int, int]
    ) -> tuple[list[str], dict[str, str]]:
        has = {**self._raised, **factors}
        wanted = [
            (job, Factor(has[job.number].own, levels.get(job.number, 0))) for job in jobs if job.number in has
        ]
        # The first job is raised first, since Slurm may start one at any moment.
        changes = sorted((p for p in wanted if p[1] != has[p[0].number]), key=lambda pair: -pair[1].level)
        failures = write_factors(self._commands, changes)
        self._raised = {job.number: factor for job, factor in wanted if factor.level}
        return [job.id for job, _ in changes if job.id not in failures], failures


def read_factors(commands: SlurmCommands) -> dict[int, Factor]:
    """By job number. Slurm shows only those of the jobs that could start: not held, nor to begin later."""
    rows = map(str.split, commands.run("sprio", "--noheader", "--format=%i %S").splitlines())
    return {int(row[0]): Factor.of(int(row[1])) for row in rows if len(row) == 2 and row[0].isdecimal()}


def write_factors(commands: SlurmCommands, factors: Iterable[tuple[SlurmJob, Factor]]) -> dict[str, str]:
    """Returns the reason for each job whose factor could not be set. One that has just ended needs none."""
    failures = {}
    for job, factor in factors:
        try:
            commands.run("scontrol", "update", f"JobId={job.id}", f"SiteFactor={factor.value}")
        except CommandRefusedError as error:
            if "already finished" not in str(error):
                failures[job.id] = str(error).rstrip(".")
    return failures


def credit_age(commands: SlurmCommands, site: Site, released: Iterable[SlurmJob], now: Instant) -> None:
    """Give jobs that have just been released the priority for the age that their hold denied them."""
    ready = (job for job in released if job.eligible <= now and not job.dependency)
    owed = [
        (job, credit)
        for job in ready
        if (credit := site.age_priority(now - max(job.submitted, job.eligible)))
    ]
    if not owed:
        return
    # Slurm shows a released job's factor only once its scheduler has seen the job.
    deadline, numbers = time.monotonic() + FACTOR_SHOWS_WITHIN_SECONDS, {job.number for job, _ in owed}
    while unseen := numbers - (has := read_factors(commands)).keys():
        if time.monotonic() > deadline or not any(
            j.is_waiting and j.number in unseen for j in commands.jobs()[0]
        ):
            break
        time.sleep(0.5)
    short = ((job, credit) for job, credit in owed if 0 <= has.get(job.number, Factor(-1)).own < credit)
    write_factors(commands, ((job, Factor(credit)) for job, credit in short))
