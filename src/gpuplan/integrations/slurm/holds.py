"""Which of gpuplan's holds are to be lifted so that Slurm schedules the job, and which are to be put back."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.actions import Goal, handed_back, held_again, left_to_slurm, taken_back
from gpuplan.integrations.slurm.fit import rivals_of, suitable
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.nodes import SlurmNode
from gpuplan.model.units import Instant
from gpuplan.model.wording import named

# A job that Slurm is about to start may wait for a moment too.
RIVAL_AFTER_SECONDS = 10


@dataclass(frozen=True, slots=True)
class HoldChanges:
    """The jobs that are to pass from gpuplan's hold to Slurm's queue, or back, by id."""

    to_slurm: Mapping[str, Goal]
    to_gpuplan: Mapping[str, Goal]
    warnings: Sequence[str]


def hold_changes(
    settings: Settings,
    jobs: Sequence[SlurmJob],
    nodes: Sequence[SlurmNode],
    now: Instant,
    kept: Collection[str] = (),
) -> HoldChanges:
    """The jobs to leave to Slurm, and those to take back.

    Slurm gives each freed GPU to a job that it may start, so a held job would never get its turn. While such
    rivals wait for its nodes, a job therefore waits in Slurm's queue too. One that may also run in a
    partition that is not held is Slurm's for good. The jobs and arrays that are `kept` stay held,
    or are held again.
    """
    held, applied = settings.held_queues, settings.applied_queues
    nodes = [node for node in nodes if node.gpus]
    rivals = rivals_of(held, jobs, nodes)
    wanted = _nodes_of(rivals, nodes)
    long_wanted = _nodes_of((job for job in rivals if now - job.eligible >= RIVAL_AFTER_SECONDS), nodes)
    others = named("job", (job.family for job in rivals))
    to_slurm, to_gpuplan, is_shared = dict[str, Goal](), dict[str, Goal](), False
    for job in jobs:
        if job.family in kept and job.is_in(held):
            is_loose = job.is_waiting and not (job.is_held or job.pin or job.is_heterogeneous)
            to_gpuplan |= {job.id: taken_back if job.is_left_to_slurm else held_again} if is_loose else {}
            continue
        if not job.is_in(applied) or not (job.waits_for_gpuplan or job.is_left_to_slurm):
            continue
        if job.notes.pin and not job.notes.hold:  # It is about to start, or is being stopped.
            continue
        elsewhere = tuple(name for name in job.partitions if name not in held)
        if elsewhere and suitable(replace(job, partitions=elsewhere), nodes):
            to_slurm[job.id] = handed_back
        elif job.is_left_to_slurm:
            if wanted.isdisjoint(_nodes_of([job], nodes)):
                to_gpuplan[job.id] = taken_back
            else:
                is_shared = True
        elif long_wanted and not long_wanted.isdisjoint(_nodes_of([job], nodes)):
            to_slurm[job.id], is_shared = left_to_slurm(f"Slurm schedules it, in turn with {others}."), True
    warning = f"Slurm schedules gpuplan's jobs in turn with {others}, for the same nodes."
    return HoldChanges(to_slurm, to_gpuplan, [warning] if is_shared else [])


def _nodes_of(jobs: Iterable[SlurmJob], nodes: Sequence[SlurmNode]) -> set[str]:
    return {node.name for job in jobs for node in suitable(job, nodes)}
