"""A snapshot and its forecasts, as a problem for the optimizer."""

import math
from collections import defaultdict
from collections.abc import Mapping

from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.problem import Job, MaintenanceSteps, Problem, RiskTable, Service
from gpuplan.model.units import HOUR, Instant
from gpuplan.scheduler.admission import pool_of
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.queue import wait_cost
from gpuplan.scheduler.service_targets import ServiceTarget


def build_problem(context: SchedulingContext, swaps_spent: Mapping[str, int]) -> Problem:
    """GPUs are numbered afresh: jobs by latest end, free ones, then services, so what frees is adjacent."""
    settings, snapshot = context.settings, context.snapshot
    unnamed = defaultdict(list, {node.name: node.gpu_names() for node in snapshot.nodes})

    def name_gpus(nodes: GpusByNode, from_end: bool = False) -> tuple[str, ...]:
        named: list[str] = []
        for node, count in nodes.items():
            named += [unnamed[node].pop(-1 if from_end else 0) for _ in range(count)]
        return tuple(named)

    left = sorted(((_hours_left(context, a), a) for a in snapshot.running), key=lambda pair: -pair[0])
    running = [_running_job(context, attempt, hours, name_gpus(attempt.nodes)) for hours, attempt in left]
    services = [
        _service(
            target,
            name_gpus(snapshot.holdings.get(target.service.name, {}), from_end=True),
            swaps_spent.get(target.service.name, 0),
            settings.horizon_steps,
        )
        for target in context.targets
    ]
    return Problem(
        nodes=tuple(snapshot.nodes),
        services=tuple(services),
        jobs=(*running, *(_waiting_job(context, job) for job in snapshot.waiting)),
        step_minutes=settings.step_minutes,
        horizon_steps=settings.horizon_steps,
        half_life_hours=settings.planning.half_life_hours,
        penalty=context.typical_priority,
        risk=_risk_table(context),
        pools=tuple(pool_of(settings, name) for name in context.pools),
        teams=context.teams,
        maintenance=tuple(
            MaintenanceSteps(
                w.name,
                max(math.floor(_step_at(context, w.start)), 0),
                math.ceil(_step_at(context, w.end)),
                w.nodes,
            )
            for w in snapshot.maintenance
        ),
    )


def _step_at(context: SchedulingContext, time: Instant) -> float:
    return (time - context.step_start) / context.settings.step_seconds


def _hours_left(context: SchedulingContext, attempt: Attempt) -> float:
    """Step 0 is partly over, and a plan counts from its start."""
    booking = context.bookings.get(attempt.job.id)
    if booking and booking.start <= context.snapshot.time:
        return (booking.end - context.step_start) / HOUR
    left = context.seconds_left(attempt, context.parameters.planning_quantile)
    return (context.snapshot.time - context.step_start + left) / HOUR


def _running_job(context: SchedulingContext, attempt: Attempt, hours: float, holding: tuple[str, ...]) -> Job:
    job, settings = attempt.job, context.settings
    return Job(
        **job.request(gpus=attempt.gpus, checkpointable=settings.may_stop(job)),
        hours=hours,
        holding=holding,
        deadline_step=_deadline_step(context, job),
        lost_hours=settings.planning.lost_work_minutes / 60,
    )


def _waiting_job(context: SchedulingContext, job: JobSpec) -> Job:
    return Job(
        **job.request(gpus_per_node=job.gpus_per_node or _booked_share(context, job)),
        hours=_planning_seconds(context, job) / HOUR,
        min_gpus=min((context.fewest_gpus(job, p) for p in context.pools if job.may_use(p)), default=0),
        release_step=max(0, math.ceil(_step_at(context, job.earliest))) if job.earliest else 0,
        wait_cost=wait_cost(context, job),
        survival=context.forecasts.run_times[job.id],
        deadline_step=_deadline_step(context, job),
    )


def _booked_share(context: SchedulingContext, job: JobSpec) -> int | None:
    """With a stated shape its GPUs need not be adjacent, so numbering them afresh cannot displace it."""
    booking = context.bookings.get(job.id)
    return booking.gpus if booking and len(booking.nodes) == 1 else None


def _planning_seconds(context: SchedulingContext, job: JobSpec) -> float:
    """Dispatch wants a job safely over before maintenance, so near a window the plan must want that too."""
    likely, now = context.likely_seconds(job), context.snapshot.time
    windows = () if context.bookings else context.snapshot.maintenance
    if any(now + likely < window.start < now + context.safe_seconds(job) for window in windows):
        return max(likely, context.safe_seconds(job))
    return likely


def _deadline_step(context: SchedulingContext, job: JobSpec) -> int | None:
    return None if job.deadline is None else math.floor(_step_at(context, job.deadline))


def _service(target: ServiceTarget, holding: tuple[str, ...], swaps_spent: int, steps: int) -> Service:
    service = target.service
    return Service(
        name=service.name,
        demand=tuple(target.firm.take(range(steps), mode="clip").tolist()),
        min_gpus=service.min_gpus,
        max_gpus=service.max_gpus,
        swap_cap=service.swap_cap,
        priority=target.penalty,
        holding=holding,
        pool=service.pool,
        replica_gpus=service.replica_gpus,
        swaps_spent=min(swaps_spent, service.swap_cap),
    )


def _risk_table(context: SchedulingContext) -> RiskTable | None:
    cost = {pool: context.risk_in(pool).table() for pool in context.pools if context.targets_in(pool)}
    return RiskTable(context.period_seconds / HOUR, cost) if cost else None
