"""Steering Slurm by priority: each job's SiteFactor is set so that Slurm's own order follows the plan's.

A raised factor is a level, in millions, plus half a million, plus the factor that the job had before. So it
can be told from an administrator's, and undone, with nothing stored.
"""

import time
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuplan.integrations.slurm.commands import CommandRefusedError, SlurmCommands, SlurmNode
from gpuplan.integrations.slurm.fit import rivals_of
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.notation import tasks_in
from gpuplan.integrations.slurm.site import Site
from gpuplan.model.units import Instant

MOST_RAISED = 100
LEVEL = 1_000_000
# Slurm takes factors of up to 2,147,483,645.
LOWEST_LEVEL, HIGHEST_LEVEL = 1000, 2145
# A job whose own factor is larger than this has been placed by an administrator, and stays there.
MOST_OWN_FACTOR = 400_000
# The most that the site's own weights may add up to, for the levels to outweigh them.
MOST_WEIGHT = LOWEST_LEVEL * LEVEL // 2
FACTOR_SHOWS_WITHIN_SECONDS = 4


class Factor(NamedTuple):
    """A SiteFactor, as the job's own and the level that gpuplan has added to it, if any."""

    own: int
    level: int = 0

    @classmethod
    def of(cls, value: int) -> "Factor":
        level, own = value // LEVEL, value % LEVEL - LEVEL // 2
        return cls(own, level) if level >= LOWEST_LEVEL and abs(own) <= MOST_OWN_FACTOR else cls(value)

    @property
    def value(self) -> int:
        return self.own + (self.level * LEVEL + LEVEL // 2 if self.level else 0)


class Ranker:
    """Raises and restores waiting jobs' factors. Each method returns the ids changed, and the failures."""

    def __init__(self, commands: SlurmCommands) -> None:
        self._commands = commands
        self._raised: dict[
            int, Factor
        ] = {}  # Slurm stops showing the factor of a job that is held or put off.

    def rank(
        self,
        queues: Collection[str],
        order: Sequence[str],
        jobs: Sequence[SlurmJob],
        nodes: Sequence[SlurmNode],
    ) -> tuple[list[str], dict[str, str]]:
        """An array's waiting tasks have one factor, and so take the place of the first of them."""
        waiting = [job for job in jobs if job.is_waiting and not set(job.partitions).isdisjoint(queues)]
        if len(waiting) < 2 and not any(map(self._may_be_raised, waiting)):
            return [], {}
        by_task = {task: job for job in waiting for task in tasks_in(job.id)}
        ordered = list({job.number: job for task in order if (job := by_task.get(task))}.values())
        factors, own = read_factors(self._commands), {job.number for job in waiting}
        rivals = [job for job in rivals_of(queues, jobs, nodes) if job.number not in own]
        return self._set(waiting, factors, levels_for(ordered, rivals, factors))

    def restore(self, queues: Collection[str], jobs: Sequence[SlurmJob]) -> tuple[list[str], dict[str, str]]:
        waiting = [job for job in jobs if job.is_waiting and not set(job.partitions).isdisjoint(queues)]
        raised = list(filter(self._may_be_raised, waiting))
        return self._set(raised, read_factors(self._commands), {}) if raised else ([], {})

    def _may_be_raised(self, job: SlurmJob) -> bool:
        return job.number in self._raised or (job.priority or 0) >= LOWEST_LEVEL * LEVEL // 2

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


def levels_for(
    order: Sequence[SlurmJob], rivals: Iterable[SlurmJob], factors: Mapping[int, Factor]
) -> dict[int, int]:
    """By job number, the levels that put the first jobs in this order. As few as can be are changed.

    `rivals` wait for the same nodes in other queues. Only as many jobs are raised as are ahead of the
    first of those anyway, so a rival that has reached the front is not passed.
    """

    def unraised(job: SlurmJob) -> int:
        factor = factors.get(job.number, Factor(0))
        return max((job.priority or 0) - (factor.value - factor.own), 1)

    def place(job: SlurmJob) -> tuple[float, ...]:
        return -unraised(job), job.submitted, int(job.family.partition("+")[0])

    order = [
        job for job in order if job.number in factors and abs(factors[job.number].own) <= MOST_OWN_FACTOR
    ]
    first_rival = min(map(place, rivals), default=None)
    turns = sum(job.task_count for job in order if first_rival is None or place(job) < first_rival)
    raised = []
    for job in order[:MOST_RAISED] if len(order) > 1 else ():
        if (turns := turns - job.task_count) < 0:
            break
        raised.append(job)
    # Slurm adds a level to the priority that the job has anyway, so that is taken into account.
    offsets = [unraised(job) // LEVEL for job in reversed(raised)]
    now = [
        factors[j.number].level and factors[j.number].level + o
        for j, o in zip(raised[::-1], offsets, strict=True)
    ]
    heights = _ascending(now, LOWEST_LEVEL + max(offsets, default=0), HIGHEST_LEVEL + min(offsets, default=0))
    return {
        job.number: height - offset
        for job, height, offset in zip(raised[::-1], heights, offsets, strict=False)
    }


def _ascending(values: Sequence[int], lowest: int, highest: int) -> list[int]:
    """Ascending numbers within the bounds, which keep the most of `values`, or none if they cannot fit.

    They are at least two apart, since priorities within one level may differ by up to a level.
    """
    # With two taken off for each place, the longest run that never descends has room between its members.
    last = highest - 2 * (len(values) - 1)
    runs: list[list[tuple[int, int]]] = [[]]
    for index, value in enumerate(values):
        if lowest <= (slack := value - 2 * index) <= last:
            length = bisect_left(runs, slack + 1, lo=1, key=lambda run: run[-1][1])
            runs[length : length + 1] = [[*runs[length - 1], (index, slack)]]
    slacks = []
    for (first, low), (end, high) in pairwise([(-1, lowest), *runs[-1], (len(values), last)]):
        slacks += [low + (high - low) * step // (end - first) for step in range(1, end - first + 1)]
    return [slack + 2 * index for index, slack in enumerate(slacks[:-1])] if lowest <= last else []
