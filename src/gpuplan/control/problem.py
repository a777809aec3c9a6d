"""A snapshot and its forecasts, as a problem for the planners."""

from collections import defaultdict
from collections.abc import Mapping

from gpuplan.control.headroom import Need
from gpuplan.control.outlook import PLANNING_QUANTILE, Outlook
from gpuplan.control.queue import wait_cost
from gpuplan.domain.problem import Job, Problem, RiskTable, Service
from gpuplan.domain.units import HOUR
from gpuplan.domain.workloads import GpusByNode, Submission


def build_problem(outlook: Outlook, swaps_spent: Mapping[str, int], first_free_step: int = 0) -> Problem:
    """GPUs are numbered afresh: jobs by latest end, free ones, then services, so what frees is adjacent."""
    settings, snapshot = outlook.settings, outlook.snapshot
    unnamed = defaultdict(list, {node.name: node.gpu_names() for node in snapshot.nodes})

    def name_gpus(nodes: GpusByNode, from_end: bool = False) -> tuple[str, ...]:
        named: list[str] = []
        for node, count in nodes.items():
            named += [unnamed[node].pop(-1 if from_end else 0) for _ in range(count)]
        return tuple(named)

    # Step 0 is partly over, and a plan counts from its start.
    elapsed = snapshot.time - outlook.step_start
    left = [((elapsed + outlook.seconds_left(a)) / HOUR, a) for a in snapshot.running]
    running = [
        Job(a.job.id, a.gpus, hours, a.job.kind, a.job.priority, holding=name_gpus(a.nodes))
        for hours, a in sorted(left, key=lambda pair: -pair[0])
    ]
    services = [
        _service(
            need,
            name_gpus(snapshot.holdings.get(need.service.name, {}), from_end=True),
            swaps_spent.get(need.service.name, 0),
            settings.horizon_steps,
        )
        for need in outlook.needs
    ]
    return Problem(
        nodes=tuple(snapshot.nodes),
        services=tuple(services),
        jobs=(*running, *(_waiting_job(outlook, job, first_free_step) for job in snapshot.waiting)),
        step_minutes=settings.step_minutes,
        horizon_steps=settings.horizon_steps,
        half_life_hours=settings.planning.half_life_hours,
        penalty=outlook.typical_priority,
        risk=_risk_table(outlook),
    )


def _waiting_job(outlook: Outlook, job: Submission, release_step: int) -> Job:
    curve = outlook.forecasts.run_times[job.id]
    return Job(
        id=job.id,
        gpus=job.gpus,
        hours=curve.quantile(PLANNING_QUANTILE) / HOUR,
        kind=job.kind,
        priority=job.priority,
        min_gpus=min((outlook.fewest_gpus(job, p) for p in outlook.pools if job.may_use(p)), default=0),
        max_gpus=job.max_gpus,
        release_step=release_step,
        pools=job.pools,
        gpus_per_node=job.gpus_per_node,
        wait_cost=wait_cost(job, outlook.snapshot.time),
        survival=curve,
    )


def _service(need: Need, holding: tuple[str, ...], swaps_spent: int, steps: int) -> Service:
    service = need.service
    return Service(
        name=service.name,
        demand=tuple(need.firm.take(range(steps), mode="clip").tolist()),
        min_gpus=service.min_gpus,
        max_gpus=service.max_gpus,
        swap_cap=service.swap_cap,
        priority=need.penalty,
        holding=holding,
        pool=service.pool,
        replica_gpus=service.replica_gpus,
        swaps_spent=min(swaps_spent, service.swap_cap),
    )


def _risk_table(outlook: Outlook) -> RiskTable | None:
    cost = {pool: outlook.risk_in(pool).table() for pool in outlook.pools if outlook.needs_in(pool)}
    return RiskTable(outlook.period_seconds / HOUR, cost) if cost else None
