"""The live cluster as a problem that a file can hold, for a what-if.

It begins as the problem on which the scheduler draws its plan. That may say more than a file can, and may
name what no longer exists, so each part is then cut down to what the file's reader accepts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pydantic import ValidationError

from gpuplan.config import problem_file
from gpuplan.config.settings import Settings
from gpuplan.controller import set_aside
from gpuplan.controller.planning import live_inputs
from gpuplan.installation import Installation, open_installation
from gpuplan.model.cluster import Pool, Team
from gpuplan.model.errors import OutageError
from gpuplan.model.problem import Job, MaintenanceSteps, Problem, Service, dependencies_first
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import HOUR, iso
from gpuplan.model.wording import counted, listed, named
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.drawing import problem_of
from gpuplan.scheduler.parameters import DEFAULT_PARAMETERS
from gpuplan.scheduler.safeguards import apply_safeguards
from gpuplan.storage.directives import read_directives
from gpuplan.storage.state_folder import operating_modes
from gpuplan.training.champions import Models, load_models

LAST_STEP = 1_000_000  # That a file can name.
SHORTEST_HOURS = 0.001


def export_cluster(settings: Settings) -> tuple[Problem, tuple[str, ...]]:
    """The cluster as it stands, and notes on what is left out. It takes no lock, and changes no job."""
    with open_installation(settings, read_only=True) as installation:
        return export_installation(installation, load_models(installation))


def export_installation(installation: Installation, models: Models) -> tuple[Problem, tuple[str, ...]]:
    """Export what a cycle would begin from now, in the operating mode that operators are shown."""
    journal, mode = installation.journal, operating_modes(installation.settings)[0]
    observed, last, given = (
        installation.observe(),
        journal.last_cycle(mode),
        read_directives(installation.engine),
    )

    def export(seen: Snapshot) -> tuple[Problem, tuple[str, ...]]:
        inputs = live_inputs(mode, installation, models, seen, last, given)
        return export_context(SchedulingContext(*apply_safeguards(*inputs), DEFAULT_PARAMETERS))

    (problem, notes), aside = set_aside.despite_jobs(export, observed, set_aside.load(journal, mode))
    if aside:
        notes += (f"Planning fails on {named('job', aside)}. Only the GPUs that such a job holds are kept.",)
    return problem, (*notes, *observed.warnings, *models.warnings)


def export_context(context: SchedulingContext) -> tuple[Problem, tuple[str, ...]]:
    if not context.snapshot.nodes:
        why = context.snapshot.warnings or ["Run `gpuplan doctor`."]
        raise OutageError(" ".join(["No node of the cluster is up, so nothing was exported.", *why]))
    live = problem_of(context)
    jobs, left_out = _jobs(context, live)
    services, services_notes = _services(live)
    known_pools = {pool.name for pool in live.pools}
    empty_pools = dict.fromkeys(pool for job in jobs for pool in job.pools if pool not in known_pools)
    problem = replace(
        live,
        services=services,
        jobs=jobs,
        # A service's priority here is its whole live penalty, which is scaled as the scheduler scales it.
        penalty=min(float(f"{context.typical_priority:.4g}"), 1e6),
        pools=(*live.pools, *map(Pool, empty_pools)),
        teams=_teams(live, jobs),
        maintenance=tuple(_windows(context, live)),
    )
    notes = (
        _origin(context),
        *(f"Left out, as {why}: {named('job', ids)}." for why, ids in left_out.items() if ids),
        *services_notes,
        *_not_carried(context.snapshot, {job.id for job in jobs}),
        *context.forecasts.warnings,
    )
    return problem_file.from_document(problem_file.to_document(problem), "The exported cluster"), notes


def _origin(context: SchedulingContext) -> str:
    cluster = "cluster" if context.settings.managers else "simulated cluster, whose workload is synthetic,"
    return (
        f"The {cluster} at {iso(round(context.snapshot.time))}. Step 0 began at "
        f"{iso(context.step_start)}. Each job's hours are its median forecast, and each service's demand is "
        "what gpuplan keeps for it. No other job arrives."
    )


def _jobs(context: SchedulingContext, live: Problem) -> tuple[tuple[Job, ...], dict[str, list[str]]]:
    """The running jobs and then the waiting ones, and the ids that are left out for each reason."""
    running = _running(context, [job for job in live.jobs if job.holding])
    waiting = [job for job in live.jobs if not job.holding]
    nodes, present = {node.name for node in live.nodes}, {job.id for job in (*running, *waiting)}
    stranded = {job.id for job in waiting if job.nodes and nodes.isdisjoint(job.nodes)}
    waiting = [_waiting(job, nodes, present) for job in waiting]
    unwritable = {job.id for job in waiting if not _is_writable(job)} - stranded

    surplus = _beyond_limits(live, running, waiting) - stranded - unwritable
    kept, refused = {job.id for job in running}, stranded | unwritable | surplus
    for job in dependencies_first(waiting):
        if job.id not in refused and kept.issuperset(job.after):
            kept.add(job.id)
    left_out = {
        "each needs a node that is not up": stranded,
        "a name or a figure is beyond a problem file's limits": unwritable,
        "a problem file has no room for more": surplus,
        "each waits for a job that is left out": present - kept - refused,
    }
    jobs = (*running, *(job for job in waiting if job.id in kept))
    return jobs, {why: [job.id for job in waiting if job.id in ids] for why, ids in left_out.items()}


def _beyond_limits(live: Problem, running: list[Job], waiting: list[Job]) -> set[str]:
    """The end of a queue that is too long for a file, in jobs, in their sizes or in their dependencies."""
    jobs, sizes, links = len(running), len(running), 0
    for index, job in enumerate(waiting):
        jobs, sizes, links = jobs + 1, sizes + len(job.sizes()), links + len(job.after)
        if (
            jobs > problem_file.MOST_JOBS
            or sizes * len(live.pools) * live.horizon_steps > problem_file.MOST_CELLS
            or links > problem_file.MOST_DEPENDENCIES
        ):
            return {job.id for job in waiting[index:]}
    return set()


def _running(context: SchedulingContext, jobs: list[Job]) -> list[Job]:
    """A running job stays where it is, so what it asked of nodes no longer matters."""
    snapshot, now = context.snapshot, context.snapshot.time
    lost = {a.job.id: context.settings.seconds_lost(a.job, now - a.started) for a in snapshot.running}
    lasting = {attempt.job.id for attempt in snapshot.running if not attempt.terminating}
    # An attempt that is still giving up its GPUs may share its id with the job's next one.
    ids = _distinct((job.id for job in jobs), taken=(job.id for job in snapshot.waiting))
    tidied = [
        replace(
            job,
            id=job_id,
            hours=max(round(job.hours, 3), SHORTEST_HOURS) if job.id in lasting else SHORTEST_HOURS,
            lost_hours=round(lost[job.id] / HOUR, 3) if job.checkpointable else job.lost_hours,
            deadline_step=_step(job.deadline_step),
            max_gpus=None,
            gpus_per_node=None,
            pools=(),
            nodes=(),
            after=(),
        )
        for job, job_id in zip(jobs, ids, strict=True)
    ]
    return [
        job if _is_writable(job) else Job(f"running job {n}", job.gpus, job.hours, holding=job.holding)
        for n, job in enumerate(tidied)
    ]


def _waiting(job: Job, nodes: set[str], present: set[str]) -> Job:
    """A file has no `min_gpus`, so the job asks for the fewest GPUs that its model fits on."""
    gpus = job.sizes()[0]
    return replace(
        job,
        gpus=gpus,
        hours=max(round(job.hours_on(gpus), 3), SHORTEST_HOURS),
        max_gpus=job.max_gpus and max(job.max_gpus, gpus),
        release_step=min(job.release_step, LAST_STEP),
        deadline_step=_step(job.deadline_step),
        nodes=tuple(filter(nodes.__contains__, job.nodes)),
        after=tuple(filter(present.__contains__, job.after)),
    )


def _is_writable(job: Job) -> bool:
    try:
        problem_file.JobEntry.model_validate(problem_file.entry_of(job, problem_file.JobEntry))
    except ValidationError:
        return False
    return True


def _step(step: int | None) -> int | None:
    return None if step is None else min(max(step, 0), LAST_STEP)


def _services(live: Problem) -> tuple[tuple[Service, ...], list[str]]:
    pools, services, notes = {node.pool for node in live.nodes}, list[Service](), list[str]()
    for service in live.services:
        if service.pool not in pools:
            notes.append(f"Left out, as no node of its pool is up: service {service.name}.")
            continue
        if (pod := service.pod_gpus or service.replica_gpus) != service.replica_gpus:
            notes.append(f"A replica of {service.name} spans nodes. Here each of its pods counts as one.")
        services.append(replace(service, replica_gpus=pod, priority=min(round(service.priority, 3), 1e6)))
    return tuple(services), notes


def _teams(live: Problem, jobs: Iterable[Job]) -> tuple[Team, ...]:
    """A file must list every team. One that is not configured has used its share, which changes no weight."""
    known = {"", *(team.name for team in live.teams)}
    shares, used = sum(team.share for team in live.teams), sum(team.used for team in live.teams)
    others = dict.fromkeys(job.team for job in jobs if job.team not in known)
    return (*live.teams, *(Team(name, used=used / shares if shares else 0.0) for name in others))


def _windows(context: SchedulingContext, live: Problem) -> Iterator[MaintenanceSteps]:
    """Those that are yet to end, on the nodes that are up."""
    known = {node.name for node in live.nodes}
    names = _distinct(window.name[:200] or "maintenance" for window in live.maintenance)
    for real, window, name in zip(context.snapshot.maintenance, live.maintenance, names, strict=True):
        nodes = tuple(filter(known.__contains__, window.nodes))
        if nodes and real.end > context.snapshot.time and window.start < LAST_STEP:
            yield MaintenanceSteps(name, window.start, min(window.end, LAST_STEP), nodes)


def _distinct(names: Iterable[str], taken: Iterable[str] = ()) -> Iterator[str]:
    uses = Counter(taken)
    for name in names:
        uses[name] += 1
        yield name if uses[name] == 1 else f"{name}#{uses[name]}"


def _not_carried(snapshot: Snapshot, exported: set[str]) -> Iterator[str]:
    """What binds the cluster now, and has no field in a problem file."""
    if observed := [job.id for job in snapshot.waiting if not job.managed and job.id in exported]:
        yield f"Planned like the rest, though not gpuplan's to start: {named('job', observed)}."
    if held := [job_id for job_id in snapshot.unplanned if job_id not in exported]:
        yield f"Left out, as held or not planned (see `gpuplan explain`): {named('job', held)}."
    if unlisted := sum(snapshot.unlisted.values()):
        yield f"Left out: {counted(unlisted, 'later task')} of long arrays."
    if snapshot.limits:
        yield f"Left out: the cluster manager's own limits ({listed(each.name for each in snapshot.limits)})."
    if snapshot.pending:
        yield f"Left out: {counted(len(snapshot.pending), 'pending pod')} that gpuplan does not manage."
