"""Stopping a job over several polls: it gets notice, and is requeued when that ends or when it exits.

What is under way is noted in the job's comment, so no call waits and a restart loses nothing. A stop is
carried on even while gpuplan is paused. It has these limits:

- A job that exits during its notice is requeued whatever its exit code, so one that had finished runs again.
- Until that requeue, Slurm takes the job to have ended. It may send mail, or start a dependent job that
  gpuplan does not hold. If gpuplan is then down for longer than MinJobAge, the job is not requeued.
- Someone else's `requeuehold` during the notice looks like gpuplan's own. A `scontrol hold` is respected.
- A job of another partition may take the freed GPUs first, if Slurm ranks it higher.
"""

import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpuplan.integrations.slurm.actions import Goal, noted, reach_goals, stopped
from gpuplan.integrations.slurm.commands import CommandRefusedError, SlurmCommands
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.notation import expand_hostlist
from gpuplan.integrations.slurm.notice import notice_for
from gpuplan.model.units import Instant

log = logging.getLogger(__name__)


def begin_stop(commands: SlurmCommands, job: SlurmJob, most_seconds: float) -> str | None:
    """Give the job its notice, or requeue it if it is owed none. Returns the reason if that failed."""
    if job.is_being_stopped:
        return None
    if not (job.is_running and job.may_requeue and job.pin):
        return _reach(commands, job, stopped)
    notice = notice_for(commands, job, most_seconds) if job.state == "RUNNING" else None
    # The note goes first, or a job that exited on the signal could pass for finished.
    note = job.pin._replace(notice_ends=math.ceil(time.time() + notice.seconds) if notice else 0)
    if failure := _reach(commands, job, noted(note)):
        return failure
    if not notice:
        return _reach(commands, replace(job, notes=job.notes._replace(pin=note)), stopped)
    try:
        notice.send(commands, job.id)
    except CommandRefusedError as error:
        log.warning("Job %s is being stopped without its signal. %s", job.id, error)
    return None


def goals_of_stops(
    jobs: Sequence[SlurmJob], working: Collection[str], now: Instant, start_grace: float
) -> Mapping[str, Goal]:
    """What the stops that are under way need now.

    A job that waits for a stopped one's nodes has its pin dated afresh, so that its time to start counts from
    about when they are free. Slurm drains a node whose job will not die, which is then no longer `working`.
    """
    leaving = [job for job in jobs if job.is_being_stopped]
    nodes = {node for job in leaving for node in (*job.nodes, *job.completing_on) if node in working}
    goals: dict[str, Goal] = {}
    for job in jobs if leaving else ():
        if job.notice_ends is not None:
            if (now >= job.notice_ends or not job.is_running) and not job.completing_on:
                goals[job.id] = stopped
        elif job.is_waiting and job.pin and not job.is_held:
            is_behind = not nodes.isdisjoint(expand_hostlist(job.required))
            if is_behind and now - job.pin.time > start_grace / 4:
                goals[job.id] = noted(job.pin._replace(time=int(now)))
    return goals


def _reach(commands: SlurmCommands, job: SlurmJob, goal: Goal) -> str | None:
    return reach_goals(commands, [job], {job.id: goal}).get(job.id)
