"""What a service may hold, and how fast that may change."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from gpuplan.domain.cluster import Node, node_of
from gpuplan.domain.plan import Plan
from gpuplan.domain.problem import Problem, Service

Steps = tuple[tuple[str, ...], ...]


def violations(problem: Problem, plan: Plan, nodes: Mapping[str, Node]) -> list[str]:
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


def partial_replicas(service: Service, gpus: Iterable[str]) -> dict[str, int]:
    if service.replica_gpus == 1:
        return {}
    counts = Counter(map(node_of, gpus))
    return {node: rest for node, count in counts.items() if (rest := count % service.replica_gpus)}


def _stays_in_band(service: Service, before: int, steps: Steps) -> Iterator[str]:
    for step, count in enumerate(map(len, steps)):
        if count != before and not min(service.min_gpus, before) <= count <= max(service.max_gpus, before):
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
        if partial_replicas(service, gained) != partial_replicas(service, lost):
            yield f"{where}: splits a replica"
        before = now


def _gains_only_open_gpus(
    problem: Problem, service: Service, holding: Iterable[str], steps: Steps, nodes: Mapping[str, Node]
) -> Iterator[str]:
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
