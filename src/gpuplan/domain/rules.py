"""The five rules: the one checker that every plan passes before anyone sees it.

A plan is not blamed for what it inherits. `inherited_faults` reports that, and the plan may not worsen it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gpuplan.domain.cluster import Node, node_of
from gpuplan.domain.plan import PlacedJob, Plan
from gpuplan.domain.problem import Job, Problem, Service

Steps = tuple[tuple[str, ...], ...]


def violations(problem: Problem, plan: Plan) -> list[str]:
    if broken := list(_every_workload_appears_once(problem, plan)):
        return broken
    nodes = nodes_by_gpu(problem)
    jobs = {job.id: job for job in problem.jobs}
    for entry in plan.jobs:
        job = jobs[entry.id]
        broken += _stays_put(job, entry) if job.holding else _starts_legally(problem, job, entry, nodes)
    held = {entry.name: entry.gpus for entry in plan.services}
    holdings = usable_holdings(problem, nodes)
    for service in problem.services:
        steps, before = held[service.name], holdings[service.name]
        if plan.mode == "fifo":  # The baseline's reservation predates step 0.
            before = list(steps[0])
        broken += _stays_in_band(service, len(before), steps)
        broken += _swaps_legally(service, before, steps, nodes)
    return broken or list(_one_workload_on_each_gpu(problem, plan, jobs))


def inherited_faults(problem: Problem) -> list[str]:
    """How the state already breaks the rules, and what a plan does about it."""
    nodes = nodes_by_gpu(problem)
    faults, holder = [], dict[str, str]()
    for job in problem.jobs:
        for gpu in job.holding:
            if gpu not in nodes:
                faults.append(f"Job {job.id} runs on {gpu}, which is not in the cluster.")
            elif holder.setdefault(gpu, job.id) != job.id:
                faults.append(f"Jobs {holder[gpu]} and {job.id} both run on {gpu}. Neither is moved.")
    holdings = usable_holdings(problem, nodes)
    for service in problem.services:
        name, usable = f"Service {service.name}", holdings[service.name]
        if lost := sorted(set(service.holding) - set(usable)):
            faults.append(f"{name} cannot keep {', '.join(lost)}: held by another, or not in its pool.")
        if not service.min_gpus <= len(usable) <= service.max_gpus:
            faults.append(
                f"{name} holds {len(usable)} GPUs, outside its band of {service.min_gpus} to "
                f"{service.max_gpus}. It returns as its swap cap and the free GPUs allow."
            )
        if partial := _partial_replicas(service, usable):
            faults.append(f"{name} holds part of a replica on {', '.join(partial)}, and keeps it.")
    return faults


def nodes_by_gpu(problem: Problem) -> dict[str, Node]:
    return {gpu: node for node in problem.nodes for gpu in node.gpu_names()}


def usable_holdings(problem: Problem, nodes: Mapping[str, Node]) -> dict[str, list[str]]:
    """What each service starts from: its GPUs that are in its pool, and that nothing else has a claim to."""
    taken = {gpu for job in problem.jobs for gpu in job.holding}
    holdings = {}
    for service in problem.services:
        known = (gpu for gpu in dict.fromkeys(service.holding) if gpu in nodes and gpu not in taken)
        holdings[service.name] = [gpu for gpu in known if nodes[gpu].pool == service.pool]
        taken.update(holdings[service.name])
    return holdings


def _every_workload_appears_once(problem: Problem, plan: Plan) -> Iterator[str]:
    listed = [entry.id for entry in plan.jobs] + [entry.id for entry in plan.waiting]
    if sorted(listed) != sorted(job.id for job in problem.jobs):
        yield "each job must be either placed or waiting, once"
    running = {job.id for job in problem.jobs if job.holding}
    yield from (f"{entry.id}: a running job was dropped" for entry in plan.waiting if entry.id in running)
    if sorted(entry.name for entry in plan.services) != sorted(s.name for s in problem.services):
        yield "the plan's services are not the problem's"
    for entry in plan.services:
        if len(entry.gpus) != problem.horizon_steps:
            yield f"{entry.name}: needs one list of GPUs for each of {problem.horizon_steps} steps"


def _stays_put(job: Job, entry: PlacedJob) -> Iterator[str]:
    if entry.start != 0 or (entry.gpus != job.holding and sorted(entry.gpus) != sorted(job.holding)):
        yield f"{job.id}: a running job was moved"


def _starts_legally(problem: Problem, job: Job, entry: PlacedJob, nodes: Mapping[str, Node]) -> Iterator[str]:
    if not job.release_step <= entry.start < problem.horizon_steps:
        yield f"{job.id}: may not start at step {entry.start}"
    if len(entry.gpus) not in job.sizes():
        yield f"{job.id}: {len(entry.gpus)} GPUs is not one of its sizes, {job.sizes()}"
    elif len(nodes.keys() & entry.gpus) != len(entry.gpus):
        yield f"{job.id}: names a GPU twice, or one that is not in the cluster"
    else:
        pools = {nodes[gpu].pool for gpu in entry.gpus}
        if len(pools) > 1 or not job.may_use(pools.pop()):
            yield f"{job.id}: is not inside one of its pools"
        if not _has_shape(job, entry.gpus, nodes):
            yield f"{job.id}: {', '.join(entry.gpus)} is not a block of its shape"


def _has_shape(job: Job, gpus: tuple[str, ...], nodes: Mapping[str, Node]) -> bool:
    if len(gpus) == 1:
        return True
    counts = Counter(nodes[gpu] for gpu in gpus)
    if job.gpus_per_node:
        return set(counts.values()) == {min(job.gpus_per_node, len(gpus))}
    if len(counts) > 1:
        return all(count == node.gpus for node, count in counts.items())
    indexes = [int(gpu.rpartition("/")[2]) for gpu in gpus]
    return max(indexes) - min(indexes) + 1 == len(gpus)


def _stays_in_band(service: Service, before: int, steps: Steps) -> Iterator[str]:
    for step, count in enumerate(map(len, steps)):
        if not min(service.min_gpus, before) <= count <= max(service.max_gpus, before):
            yield f"{service.name} at step {step}: {count} GPUs is outside its band"
        before = count


def _swaps_legally(
    service: Service, holding: Iterable[str], steps: Steps, nodes: Mapping[str, Node]
) -> Iterator[str]:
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
        if _partial_replicas(service, gained) != _partial_replicas(service, lost):
            yield f"{where}: splits a replica"
        before = now


def _partial_replicas(service: Service, gpus: Iterable[str]) -> dict[str, int]:
    if service.replica_gpus == 1:
        return {}
    counts = Counter(map(node_of, gpus))
    return {node: rest for node, count in counts.items() if (rest := count % service.replica_gpus)}


def _one_workload_on_each_gpu(problem: Problem, plan: Plan, jobs: Mapping[str, Job]) -> Iterator[str]:
    taken: dict[str, int] = {}  # One bit for each step.
    for name, gpus, start, end, inherited in _stretches(problem, plan, jobs):
        steps = (1 << min(end, problem.horizon_steps)) - (1 << start)
        for gpu in gpus:
            others = taken.get(gpu, 0)
            if others & steps and not inherited:
                step = (others & steps).bit_length() - 1
                yield f"{name}: shares {gpu} with another workload at step {step}"
            taken[gpu] = others | steps


def _stretches(
    problem: Problem, plan: Plan, jobs: Mapping[str, Job]
) -> Iterator[tuple[str, Iterable[str], int, int, bool]]:
    """Who holds which GPUs from when to when, and whether that is inherited. Running jobs come first."""
    for entry in sorted(plan.jobs, key=lambda entry: not jobs[entry.id].holding):
        end = entry.start + problem.run_steps(jobs[entry.id], len(entry.gpus))
        yield entry.id, entry.gpus, entry.start, end, bool(jobs[entry.id].holding)
    for service in plan.services:
        since: dict[str, int] = {}
        for step, gpus in enumerate((*service.gpus, ())):
            if step == 0 or gpus != service.gpus[step - 1]:
                for gpu in since.keys() ^ gpus:
                    if gpu in since:
                        yield service.name, (gpu,), since.pop(gpu), step, False
                    else:
                        since[gpu] = step
