"""A snapshot and its forecasts, as a problem for the planners."""

import math
from collections import defaultdict
from collections.abc import Mapping

from gpuplan.config.hardware import PoolSettings
from gpuplan.control.headroom import Need
from gpuplan.control.outlook import PLANNING_QUANTILE, Outlook
from gpuplan.control.queue import wait_cost
from gpuplan.domain.cluster import Pool
from gpuplan.domain.problem import Job, Problem, RiskTable, Service, Window
from gpuplan.domain.units import HOUR, Instant
from gpuplan.domain.workloads import Attempt, GpusByNode, Submission
from gpuplan.forecasting.priors import gpu_memory_gb


def build_problem(outlook: Outlook, swaps_spent: Mapping[str, int]) -> Problem:
    """GPUs are numbered afresh: jobs by latest end, free ones, then services, so what frees is adjacent."""
    settings, snapshot = outlook.settings, outlook.snapshot
    unnamed = defaultdict(list, {node.name: node.gpu_names() for node in snapshot.nodes})

    def name_gpus(nodes: GpusByNode, from_end: bool = False) -> tuple[str, ...]:
        named: list[str] = []
        for node, count in nodes.items():
            named += [unnamed[node].pop(-1 if from_end else 0) for _ in range(count)]
        return tuple(named)

    left = sorted(((_hours_left(outlook, a), a) for a in snapshot.running), key=lambda pair: -pair[0])
    running = [_running_job(outlook, attempt, hours, name_gpus(attempt.nodes)) for hours, attempt in left]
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
        jobs=(*running, *(_waiting_job(outlook, job) for job in snapshot.waiting)),
        step_minutes=settings.step_minutes,
        horizon_steps=settings.horizon_steps,
        half_life_hours=settings.planning.half_life_hours,
        penalty=outlook.typical_priority,
        risk=_risk_table(outlook),
        pools=tuple(_pool(settings.pool(name)) for name in outlook.pools),
        teams=outlook.teams,
        maintenance=tuple(
            Window(
                w.name,
                max(math.floor(_step_at(outlook, w.start)), 0),
                math.ceil(_step_at(outlook, w.end)),
                w.nodes,
            )
            for w in snapshot.maintenance
        ),
    )


def _step_at(outlook: Outlook, time: Instant) -> float:
    return (time - outlook.step_start) / outlook.settings.step_seconds


def _hours_left(outlook: Outlook, attempt: Attempt) -> float:
    """Step 0 is partly over, and a plan counts from its start."""
    booking = outlook.bookings.get(attempt.job.id)
    if booking and booking.start <= outlook.snapshot.time:
        return (booking.end - outlook.step_start) / HOUR
    return (outlook.snapshot.time - outlook.step_start + outlook.seconds_left(attempt)) / HOUR


def _running_job(outlook: Outlook, attempt: Attempt, hours: float, holding: tuple[str, ...]) -> Job:
    job, settings = attempt.job, outlook.settings
    return Job(
        id=job.id,
        gpus=attempt.gpus,
        hours=hours,
        kind=job.kind,
        priority=job.priority,
        holding=holding,
        team=job.team,
        cpus=job.cpus,
        memory_gb=job.memory_gb,
        deadline_step=_deadline_step(outlook, job),
        checkpointable=settings.may_stop(job),
        lost_hours=settings.planning.lost_work_minutes / 60,
    )


def _waiting_job(outlook: Outlook, job: Submission) -> Job:
    return Job(
        id=job.id,
        gpus=job.gpus,
        hours=_planning_seconds(outlook, job) / HOUR,
        kind=job.kind,
        priority=job.priority,
        min_gpus=min((outlook.fewest_gpus(job, p) for p in outlook.pools if job.may_use(p)), default=0),
        max_gpus=job.max_gpus,
        release_step=max(0, math.ceil(_step_at(outlook, job.earliest))) if job.earliest else 0,
        pools=job.pools,
        gpus_per_node=job.gpus_per_node or _booked_share(outlook, job),
        wait_cost=wait_cost(outlook, job),
        survival=outlook.forecasts.run_times[job.id],
        team=job.team,
        nodes=job.nodes,
        gpu_memory_gb=job.gpu_memory_gb,
        cpus=job.cpus,
        memory_gb=job.memory_gb,
        deadline_step=_deadline_step(outlook, job),
        after=job.after,
    )


def _booked_share(outlook: Outlook, job: Submission) -> int | None:
    """With a stated shape its GPUs need not be adjacent, so numbering them afresh cannot displace it."""
    booking = outlook.bookings.get(job.id)
    return booking.gpus if booking and len(booking.nodes) == 1 else None


def _planning_seconds(outlook: Outlook, job: Submission) -> float:
    """Dispatch wants a job safely over before maintenance, so near a window the plan must want that too."""
    likely, now = outlook.forecasts.run_times[job.id].quantile(PLANNING_QUANTILE), outlook.snapshot.time
    windows = () if outlook.bookings else outlook.snapshot.maintenance
    if any(now + likely < window.start < now + outlook.safe_seconds(job) for window in windows):
        return max(likely, outlook.safe_seconds(job))
    return likely


def _deadline_step(outlook: Outlook, job: Submission) -> int | None:
    return None if job.deadline is None else math.floor(_step_at(outlook, job.deadline))


def _pool(pool: PoolSettings) -> Pool:
    return Pool(pool.name, pool.speed, gpu_memory_gb(pool.gpu_type, pool.gpu_memory_gb), pool.price or 0.0)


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
