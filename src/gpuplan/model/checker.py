"""The independent checker, which every plan passes before anyone sees it.

`violations` checks each job and service by itself, and then what they share: GPUs, each node's CPUs and
memory, and each team's cap. A plan is not blamed for what it inherits. `inherited_faults` reports that, and
the plan may not worsen it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpuplan.model.cluster import Node, node_of, nodes_by_gpu
from gpuplan.model.plan import PlacedJob, Plan
from gpuplan.model.problem import Job, MaintenanceSteps, Problem, Service
from gpuplan.model.runs import PlannedRun, late_jobs, running_now, runs_of, team_loads
from gpuplan.model.wording import listed

Steps = tuple[tuple[str, ...], ...]

RESOURCES = {"cpus": "CPUs", "memory_gb": "GB of memory"}
ROUNDING = 1e-9
MOST_CLASHES_NAMED = 20


def checked(problem: Problem, draft: Plan) -> Plan:
    """The plan, with warnings of the faults that it inherits and the deadlines that it misses."""
    if broken := violations(problem, draft):
        raise AssertionError(f"gpuplan made an illegal plan, which is a bug: {'; '.join(broken[:5])}")
    warnings = (*inherited_faults(problem), *missed_deadlines(problem, draft), *draft.warnings)
    return replace(draft, warnings=warnings)


def violations(problem: Problem, plan: Plan) -> list[str]:
    """How the plan breaks the rules, in words. It is empty for a legal plan."""
    if broken := list(_every_workload_appears_once(problem, plan)):
        return broken
    nodes = nodes_by_gpu(problem.nodes)
    if broken := [*_job_violations(problem, plan, nodes), *_service_violations(problem, plan, nodes)]:
        return broken
    runs = runs_of(problem, plan.jobs)
    return [
        *_avoids_maintenance(problem, runs),
        *_follows_dependencies(problem, runs),
        *_one_workload_on_each_gpu(problem, plan, runs),
        *_fits_cpus_and_memory(problem, runs),
        *_keeps_teams_within_caps(problem, runs),
    ]


def _every_workload_appears_once(problem: Problem, plan: Plan) -> Iterator[str]:
    """Each job is either placed or left waiting, and each service has a holding in every step."""
    ids = [entry.id for entry in plan.jobs] + [entry.id for entry in plan.waiting]
    if sorted(ids) != sorted(job.id for job in problem.jobs):
        yield "each job must be either placed or waiting, once"
    running = {job.id for job in problem.jobs if job.holding}
    yield from (f"{entry.id}: a running job was dropped" for entry in plan.waiting if entry.id in running)
    if sorted(entry.name for entry in plan.services) != sorted(s.name for s in problem.services):
        yield "the plan's services are not the problem's"
    for entry in plan.services:
        if len(entry.gpus) != problem.horizon_steps:
            yield f"{entry.name}: needs one list of GPUs for each of {problem.horizon_steps} steps"


def _job_violations(problem: Problem, plan: Plan, nodes: Mapping[str, Node]) -> list[str]:
    jobs, broken = {job.id: job for job in problem.jobs}, list[str]()
    for entry in plan.jobs:
        job = jobs[entry.id]
        broken += _stays_put(job, entry) if job.holding else _starts_legally(problem, job, entry, nodes)
        if entry.stop is not None:
            broken += _stops_legally(problem, job, entry.stop)
    return broken


def _avoids_maintenance(problem: Problem, runs: Sequence[PlannedRun]) -> Iterator[str]:
    """A new job overlaps no maintenance of its nodes, even past the horizon."""
    for run, window in _maintenance_clashes(problem, runs):
        if not run.job.holding:
            yield f"{run.job.id}: runs into maintenance {window.name}"


def _maintenance_clashes(
    problem: Problem, runs: Sequence[PlannedRun]
) -> Iterator[tuple[PlannedRun, MaintenanceSteps]]:
    for window in problem.maintenance:
        closed = set(window.nodes)
        for run in runs:
            if window.overlaps(run.start, run.end) and not closed.isdisjoint(run.nodes()):
                yield run, window


def _follows_dependencies(problem: Problem, runs: Sequence[PlannedRun]) -> Iterator[str]:
    """A job starts once those in `after` have ended. If one is left waiting or is stopped, it waits too."""
    followers = [run for run in runs if run.job.after and not run.job.holding]
    if not followers:
        return
    known = {job.id for job in problem.jobs}
    ends = {run.job.id: run.end for run in runs if not run.is_stopped}
    for run in followers:
        for earlier in run.job.after:
            if earlier in known and (earlier not in ends or ends[earlier] > run.start):
                yield f"{run.job.id}: starts before {earlier} has ended"


def _stays_put(job: Job, entry: PlacedJob) -> Iterator[str]:
    """A running job is never moved. It may run past the horizon."""
    if entry.start != 0 or (entry.gpus != job.holding and sorted(entry.gpus) != sorted(job.holding)):
        yield f"{job.id}: a running job was moved"


def _stops_legally(problem: Problem, job: Job, stop: int) -> Iterator[str]:
    """Only a running, checkpointable job may be stopped. It does not restart in the same plan."""
    if not (job.holding and job.checkpointable):
        yield f"{job.id}: only a running, checkpointable job may be stopped"
    elif not 0 <= stop < min(problem.run_steps(job, len(job.holding)), problem.horizon_steps):
        yield f"{job.id}: may not stop at step {stop}"


def _starts_legally(problem: Problem, job: Job, entry: PlacedJob, nodes: Mapping[str, Node]) -> Iterator[str]:
    """A job starts at or after its release, on `gpus` GPUs or a doubling of that up to `max_gpus`."""
    if not max(0, job.release_step) <= entry.start < problem.horizon_steps:
        yield f"{job.id}: may not start at step {entry.start}"
    if len(entry.gpus) not in job.sizes():
        yield f"{job.id}: {len(entry.gpus)} GPUs is not one of its sizes, {job.sizes()}"
    elif len(nodes.keys() & entry.gpus) != len(entry.gpus):
        yield f"{job.id}: names a GPU twice, or one that is not in the cluster"
    else:
        used = list({(node := nodes[gpu]).name: node for gpu in entry.gpus}.values())
        yield from _uses_eligible_nodes(problem, job, used)
        if not _has_shape(job, entry.gpus, used):
            yield f"{job.id}: {', '.join(entry.gpus)} is not a block of its shape"


def _uses_eligible_nodes(problem: Problem, job: Job, used: Sequence[Node]) -> Iterator[str]:
    """A job starts only on nodes that suit it.

    They are up, are among its `nodes`, and share one island. They are all in one of its `pools`, whose GPUs
    have the memory that it needs. Work that is already on a drained node may stay.
    """
    pool, island = used[0].pool, used[0].island
    if not job.may_use(pool) or (len(used) > 1 and any(node.pool != pool for node in used)):
        yield f"{job.id}: is not inside one of its pools"
    elif job.gpu_memory_gb and not problem.suits(job, pool):
        yield f"{job.id}: needs more GPU memory than pool {pool} has"
    for node in used:
        if node.island != island:
            yield f"{job.id}: is not inside one island"
        if job.nodes and node.name not in job.nodes:
            yield f"{job.id}: {node.name} is not one of its nodes"
        if node.state != "up":
            yield f"{job.id}: starts on {node.name}, which is {node.state}"


def _has_shape(job: Job, gpus: tuple[str, ...], used: Sequence[Node]) -> bool:
    """A job's GPUs are a contiguous run in one node, or several whole nodes.

    A job that states `gpus_per_node` takes any that many GPUs of each node instead.
    """
    if len(gpus) == 1:
        return True
    if job.gpus_per_node:
        return set(Counter(map(node_of, gpus)).values()) == {min(job.gpus_per_node, len(gpus))}
    if len(used) > 1:
        return len(gpus) == sum(node.gpus for node in used)
    indexes = [int(gpu.rpartition("/")[2]) for gpu in gpus]
    return max(indexes) - min(indexes) + 1 == len(gpus)


def _service_violations(problem: Problem, plan: Plan, nodes: Mapping[str, Node]) -> list[str]:
    held, broken = {entry.name: entry.gpus for entry in plan.services}, list[str]()
    holdings = usable_holdings(problem, nodes)
    has_closures = problem.maintenance or any(node.state != "up" for node in problem.nodes)
    for service in problem.services:
        steps, before = held[service.name], holdings[service.name]
        if has_closures:
            broken += _gains_only_open_gpus(problem, service, before, steps, nodes)
        if plan.mode == "fifo":  # The baseline's reservation predates step 0.
            before = list(steps[0])
        broken += _stays_in_band(service, len(before), steps)
        broken += _swaps_legally(service, before, steps, nodes)
    return broken


def usable_holdings(problem: Problem, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    """What each service starts from: the working GPUs in its pool that nothing else has a claim to."""
    taken = {gpu for job in problem.jobs for gpu in job.holding}
    holdings = {}
    for service in problem.services:
        known = (gpu for gpu in dict.fromkeys(service.holding) if gpu in nodes and gpu not in taken)
        holdings[service.name] = [
            gpu for gpu in known if nodes[gpu].pool == service.pool and nodes[gpu].state != "failed"
        ]
        taken.update(holdings[service.name])
    return holdings


def _partial_replicas(service: Service, gpus: Iterable[str]) -> dict[str, int]:
    if service.replica_gpus == 1:
        return {}
    counts, pod = Counter(map(node_of, gpus)), service.pod_gpus or service.replica_gpus
    return {node: rest for node, count in counts.items() if (rest := count % pod)}


def _stays_in_band(service: Service, before: int, steps: Steps) -> Iterator[str]:
    """A service holds between `min_gpus` and `max_gpus`."""
    for step, count in enumerate(map(len, steps)):
        if count != before and not min(service.min_gpus, before) <= count <= max(service.max_gpus, before):
            yield f"{service.name} at step {step}: {count} GPUs is outside its band"
        before = count


def _swaps_legally(
    service: Service, holding: Iterable[str], steps: Steps, nodes: Mapping[str, Node]
) -> Iterator[str]:
    """A service gains and gives up at most `swap_cap` GPUs in all, from one step to the next.

    It holds only GPUs of its own pool, and splits no replica.
    """
    before = set(holding)
    for step, gpus in enumerate(steps):
        if step and gpus == steps[step - 1]:
            continue
        where, now = f"{service.name} at step {step}", set(gpus)
        gained, lost = now - before, before - now
        if len(now) != len(gpus):
            yield f"{where}: names a GPU twice"
        if len(gained) + len(lost) > service.swaps_allowed(step):
            yield f"{where}: swaps {len(gained) + len(lost)} GPUs, over its cap"
        if any(gpu not in nodes or nodes[gpu].pool != service.pool for gpu in (gained if step else now)):
            yield f"{where}: holds a GPU outside its pool"
        lacks_pods = (len(gained) - len(lost)) % service.replica_gpus
        if lacks_pods or _partial_replicas(service, gained) != _partial_replicas(service, lost):
            yield f"{where}: splits a replica"
        before = now


def _gains_only_open_gpus(
    problem: Problem, service: Service, holding: Iterable[str], steps: Steps, nodes: Mapping[str, Node]
) -> Iterator[str]:
    """A service gains no GPU on a node that is drained, has failed or is under maintenance."""
    before = set(holding)
    for step, gpus in enumerate(steps):
        where, gained = f"{service.name} at step {step}", set(gpus) - before
        closed = problem.under_maintenance(step) if gained else ()
        for gpu in sorted(nodes.keys() & gained):
            if nodes[gpu].state != "up":
                yield f"{where}: gains {gpu}, whose node is {nodes[gpu].state}"
            elif nodes[gpu].name in closed:
                yield f"{where}: gains {gpu}, whose node is under maintenance"
        before = set(gpus)


def _one_workload_on_each_gpu(problem: Problem, plan: Plan, runs: Sequence[PlannedRun]) -> Iterator[str]:
    """A GPU has at most one workload in a step."""
    taken: dict[str, int] = {}  # One bit for each step.
    for name, gpus, start, end, inherited in _stretches(plan, runs):
        steps = (1 << min(end, problem.horizon_steps)) - (1 << start)
        for gpu in gpus:
            others = taken.get(gpu, 0)
            if others & steps and not inherited:
                step = (others & steps).bit_length() - 1
                yield f"{name}: shares {gpu} with another workload at step {step}"
            taken[gpu] = others | steps


def _fits_cpus_and_memory(problem: Problem, runs: Sequence[PlannedRun]) -> Iterator[str]:
    """The jobs on a node need at most its CPUs and its memory."""
    for node, limit, step, there in _overloads(problem, runs):
        if new := [run.job.id for run in there if not run.job.holding]:
            yield f"{new[-1]}: takes {node} over its {limit} at step {step}"


def _overloads(
    problem: Problem, runs: Sequence[PlannedRun]
) -> Iterator[tuple[str, str, int, list[PlannedRun]]]:
    """The node, limit, step and jobs of each excess. Use only rises when a job starts."""
    needy = [run for run in runs if run.job.cpus or run.job.memory_gb]
    by_node = defaultdict(list)
    for run in needy:
        for name in run.nodes():
            by_node[name].append(run)
    for node in problem.nodes if needy else ():
        for resource, unit in RESOURCES.items():
            if (limit := getattr(node, resource)) is None:
                continue
            users = [run for run in by_node[node.name] if getattr(run.job, resource)]
            for step in sorted({run.start for run in users}):
                there = [run for run in users if run.start <= step < run.end]
                if sum(getattr(run.job, resource) for run in there) > limit + ROUNDING:
                    yield node.name, f"{limit:g} {unit}", step, there


def _keeps_teams_within_caps(problem: Problem, runs: Sequence[PlannedRun]) -> Iterator[str]:
    """A team's jobs hold at most `quota + borrow` GPUs."""
    loads = team_loads(problem, runs)
    for team in problem.teams:
        load = loads.get(team.name, [0])
        for run in runs if max(load) > team.most_gpus else ():
            is_new_here = run.job.team == team.name and not run.job.holding
            if is_new_here and max(load[run.start : run.end]) > team.most_gpus:
                yield f"{run.job.id}: takes team {team.name} over its {team.most_gpus} GPUs"


def _stretches(plan: Plan, runs: Sequence[PlannedRun]) -> Iterator[tuple[str, Iterable[str], int, int, bool]]:
    """Who holds which GPUs from when to when, and whether that is inherited. Running jobs come first."""
    for run in sorted(runs, key=lambda run: not run.job.holding):
        yield run.job.id, run.gpus, run.start, run.end, bool(run.job.holding)
    for service in plan.services:
        since: dict[str, int] = {}
        for step, gpus in enumerate((*service.gpus, ())):
            if step == 0 or gpus != service.gpus[step - 1]:
                for gpu in since.keys() ^ gpus:
                    if gpu in since:
                        yield service.name, (gpu,), since.pop(gpu), step, False
                    else:
                        since[gpu] = step


def inherited_faults(problem: Problem) -> list[str]:
    """A cluster that already breaks a rule still gets a plan, with a warning. The plan may not make it worse.

    - A service outside its band returns as its swap cap and the free GPUs allow. It loses a GPU on which a
      job is running, or whose node has failed.
    - Running jobs that overlap, are on a failed node, or will run into maintenance stay where they are.
    - Where running jobs exceed a node's CPUs or memory, or their team's cap, no job that needs more joins.
    """
    nodes = nodes_by_gpu(problem.nodes)
    return [*_misplaced_jobs(problem, nodes), *_broken_limits(problem), *_misplaced_services(problem, nodes)]


def missed_deadlines(problem: Problem, plan: Plan) -> list[str]:
    if all(job.deadline_step is None for job in problem.jobs):
        return []
    return [
        f"Job {job.id} is to miss its deadline at step {job.deadline_step}: "
        + ("it does not finish in this plan." if end is None else f"it ends at step {end}.")
        for job, end in late_jobs(problem, runs_of(problem, plan.jobs))
    ]


def _misplaced_jobs(problem: Problem, nodes: Mapping[str, Node]) -> Iterator[str]:
    holder: dict[str, str] = {}
    for job in problem.jobs:
        failed: dict[str, None] = {}
        for gpu in job.holding:
            if gpu not in nodes:
                yield f"Job {job.id} runs on {gpu}, which is not in the cluster."
            elif holder.setdefault(gpu, job.id) != job.id:
                yield f"Jobs {holder[gpu]} and {job.id} both run on {gpu}. Neither is moved."
            elif nodes[gpu].state == "failed":
                failed[nodes[gpu].name] = None
        if failed:
            yield f"Job {job.id} runs on {', '.join(failed)}, which has failed. It stays listed there."


def _broken_limits(problem: Problem) -> Iterator[str]:
    has_needs = any(job.cpus or job.memory_gb for job in problem.jobs if job.holding)
    if not (problem.maintenance or problem.teams or has_needs):
        return
    runs = running_now(problem)
    clashes = defaultdict[MaintenanceSteps, list[str]](list)
    for run, window in _maintenance_clashes(problem, runs):
        clashes[window].append(run.job.id)
    for window, ids in clashes.items():
        who = f"Jobs {listed(ids, MOST_CLASHES_NAMED)} are" if ids[1:] else f"Job {ids[0]} is"
        if window.start > 0:
            yield f"{who} to be still running when maintenance {window.name} starts, at step {window.start}."
        else:
            yield f"{who} to be still running during maintenance {window.name}."
    for node, limit, _, _ in _overloads(problem, runs):
        yield f"The jobs on {node} need more than its {limit}. No job that needs more joins them."
    loads = team_loads(problem, runs)
    for team in problem.teams:
        if (held := loads.get(team.name, [0])[0]) > team.most_gpus:
            yield (
                f"Team {team.name} holds {held} GPUs, over its cap of {team.most_gpus}. "
                "It starts no job until it has room."
            )


def _misplaced_services(problem: Problem, nodes: Mapping[str, Node]) -> Iterator[str]:
    holdings = usable_holdings(problem, nodes)
    for service in problem.services:
        name, usable = f"Service {service.name}", holdings[service.name]
        lost = sorted(set(service.holding) - set(usable))
        if failed := [gpu for gpu in lost if gpu in nodes and nodes[gpu].state == "failed"]:
            yield f"{name} has lost {', '.join(failed)}: the node has failed."
        if foreign := [gpu for gpu in lost if gpu not in failed]:
            yield f"{name} cannot keep {', '.join(foreign)}: held by another, or not in its pool."
        if not service.min_gpus <= len(usable) <= service.max_gpus:
            yield (
                f"{name} holds {len(usable)} GPUs, outside its band of {service.min_gpus} to "
                f"{service.max_gpus}. It returns as its swap cap and the free GPUs allow."
            )
        if partial := _partial_replicas(service, usable):
            yield f"{name} holds part of a replica on {', '.join(partial)}, and keeps it."
