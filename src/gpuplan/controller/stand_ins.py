"""How a job that is set aside appears to a cycle, and then to those who read the stored cycle.

The cycle sees nothing of a waiting one. Of a running one it sees a *stand-in* on each node: a plain job that
holds the same GPUs, and is never stopped.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gpuplan.ingest.jobs import MOST_GPUS
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.plan import PlacedJob, StoredExplanation, WaitingJob
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import Instant
from gpuplan.model.wording import counted
from gpuplan.storage.cycles import StoredCycle

MOST_WARNINGS = 5
_MARK = " (set aside)"


def without_jobs(snapshot: Snapshot, job_ids: Collection[str]) -> Snapshot:
    """The snapshot with these jobs set aside. The jobs that wait for them are left out too."""
    if not job_ids:
        return snapshot
    absent = {*job_ids, *followers_of(snapshot, job_ids)}
    rest = replace(
        snapshot,
        waiting=[job for job in snapshot.waiting if job.id not in absent],
        running=[attempt for attempt in snapshot.running if attempt.job.id not in job_ids],
        unlisted={job_id: more for job_id, more in snapshot.unlisted.items() if job_id not in absent},
    )
    held, stand_ins, names = _holdings(snapshot, job_ids), [], dict[str, str]()
    for attempt in held:
        for node, gpus in attempt.nodes.items():
            job = replace(attempt.job, id=_stand_in_id(attempt, node), gpus=gpus, managed=False)
            stand_ins.append(replace(attempt, job=job, nodes={node: gpus}))
            names.setdefault(attempt.job.id, job.id)
    limits = [
        replace(limit, amounts={names.get(job_id, job_id): n for job_id, n in limit.amounts.items()})
        for limit in snapshot.limits
    ]
    return replace(rest, running=[*rest.running, *stand_ins], limits=limits)


def with_jobs_set_aside(stored: StoredCycle, observed: Snapshot, reasons: Mapping[str, str]) -> StoredCycle:
    """A cycle that ran `without_jobs`, with those jobs back under their own ids, and a warning of them."""
    if not reasons:
        return stored
    context, plan = stored.context, stored.plan
    held, followers = _holdings(observed, reasons), followers_of(observed, reasons)
    placed, run_steps = {job.id: job for job in plan.jobs}, dict(context.run_steps)
    for attempt in held:
        names = [_stand_in_id(attempt, node) for node in attempt.nodes]
        gpus = tuple(gpu for name in names for gpu in placed.pop(name).gpus)
        placed[attempt.job.id] = PlacedJob(attempt.job.id, 0, gpus)
        run_steps[attempt.job.id] = max(map(run_steps.pop, names))

    told = {job_id: f"It is set aside. {reason}" for job_id, reason in reasons.items()}
    told |= {job_id: f"It waits for job {other}, which is set aside." for job_id, other in followers.items()}
    left = [plain(job, observed.time) for job in observed.waiting if job.id in told and job.id not in placed]
    snapshot = replace(
        context.snapshot,
        running=[*(a for a in context.snapshot.running if not a.job.id.endswith(_MARK)), *held],
        limits=observed.limits,
        unlisted=observed.unlisted,
    )
    warnings = (*_warnings(reasons), *context.warnings)
    context = replace(context, snapshot=snapshot, run_steps=run_steps, warnings=warnings)
    return with_waiting(StoredCycle(context, replace(plan, jobs=tuple(placed.values()))), left, told)


def with_waiting(stored: StoredCycle, jobs: Sequence[JobSpec], reasons: Mapping[str, str]) -> StoredCycle:
    """A cycle that did not see these jobs, with them back in its queue: each with a reason, and no start."""
    context, plan = stored.context, stored.plan
    explanation = StoredExplanation(
        {**plan.explanation.starts, **{job.id: None for job in jobs}},
        {**plan.explanation.reasons, **{job.id: reasons[job.id] for job in jobs}},
    )
    queue = sorted([*context.snapshot.waiting, *jobs], key=lambda job: job.submitted)
    waiting = (*plan.waiting, *(WaitingJob(job.id, explanation) for job in jobs))
    return StoredCycle(
        replace(context, snapshot=replace(context.snapshot, waiting=queue)),
        replace(plan, waiting=waiting, explanation=explanation),
    )


def plain(job: JobSpec, now: Instant) -> JobSpec:
    """Whose job it is and what it holds, with every figure in range, and nothing else."""
    return JobSpec(
        job.id,
        int(_within(job.gpus, 1, MOST_GPUS)),
        team=_printable(job.team),
        cpus=_within(job.cpus, 0, 1e9),
        memory_gb=_within(job.memory_gb, 0, 1e9),
        submitted=_within(job.submitted, 0, now),
        description={
            key: _printable(job.description[key]) for key in ("user", "name") if key in job.description
        },
        queue=_printable(job.queue),
        manager=job.manager,
        managed=job.managed,
    )


def _stand_in_id(attempt: Attempt, node: str) -> str:
    return f"{attempt.job.id} on {node}{_MARK}"


def _holdings(snapshot: Snapshot, job_ids: Collection[str]) -> list[Attempt]:
    """A plain attempt for each of these jobs that runs. GPUs that others have a claim to are not its own."""
    known = {node.name for node in snapshot.nodes}
    others = [a for a in snapshot.running if a.job.id not in job_ids and known.issuperset(a.nodes)]
    free, held = replace(snapshot, running=others).free_gpus(), dict[str, Attempt]()
    for attempt in (attempt for attempt in snapshot.running if attempt.job.id in job_ids):
        job = plain(attempt.job, snapshot.time)
        nodes = dict(held[job.id].nodes) if job.id in held else {}
        for node, asked in attempt.nodes.items():
            if (gpus := min(asked, free.get(node, 0))) > 0:
                nodes[node], free[node] = nodes.get(node, 0) + gpus, free[node] - gpus
        if nodes:
            started = _within(attempt.started, job.submitted, snapshot.time)
            held[job.id] = Attempt(job, started, nodes, attempt.number, terminating=attempt.terminating)
    return list(held.values())


def followers_of(snapshot: Snapshot, job_ids: Collection[str]) -> dict[str, str]:
    """Each other job that waits for one of these, directly or not, and the one that it waits for."""
    direct: dict[str, list[str]] = {}
    for job in snapshot.waiting:
        for earlier in job.after if job.id not in job_ids else ():
            direct.setdefault(earlier, []).append(job.id)
    found, reached = dict[str, str](), [(job_id, job_id) for job_id in job_ids]
    for job_id, first in reached:
        for follower in direct.pop(job_id, ()):
            found.setdefault(follower, first)
            reached.append((follower, first))
    return found


def _warnings(reasons: Mapping[str, str]) -> Iterator[str]:
    for job_id in list(reasons)[:MOST_WARNINGS]:
        yield f"Job {job_id} is set aside, and the rest are planned without it. {reasons[job_id]}"
    if (more := len(reasons) - MOST_WARNINGS) > 0:
        yield f"Also set aside: {counted(more, 'more job')}. `gpuplan explain JOB` says why."


def _within(value: float, least: float, most: float) -> float:
    return least if math.isnan(value) else min(max(value, least), most)


def _printable(text: object) -> str:
    return "".join(character if character.isprintable() else "?" for character in str(text)[:200])
