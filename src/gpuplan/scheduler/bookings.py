"""Keeping to the published plan for as long as nothing new happens, so that replanning puts nothing off."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpuplan.model.cluster import node_of
from gpuplan.model.jobs import JobSpec
from gpuplan.model.plan import Plan, Proposal
from gpuplan.model.problem import Job, Problem
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.state import Booking, Route

Bookings = Mapping[str, Booking | None]


def book(context: SchedulingContext, problem: Problem, published: Plan) -> Bookings:
    step, jobs = context.settings.step_seconds, {job.id: job for job in problem.jobs}
    speeds = {node.name: problem.pool(node.pool).speed for node in problem.nodes}
    bookings: dict[str, Booking | None] = {}
    for entry in sorted(published.jobs, key=lambda entry: entry.start):
        nodes = tuple(dict.fromkeys(map(node_of, entry.gpus)))
        start = context.step_start + entry.start * step
        steps = problem.run_steps(jobs[entry.id], len(entry.gpus), speeds[nodes[0]])
        bookings[entry.id] = Booking(start, start + steps * step, nodes, len(entry.gpus))
    return bookings | {job_id: None for job_id in jobs if job_id not in bookings}


def still_hold(context: SchedulingContext) -> bool:
    """Not after an arrival, a cancellation, a missed start, an overrun, an early end or a lost node."""
    bookings, snapshot, step = context.bookings, context.snapshot, context.settings.step_seconds
    if not bookings or any(job.id not in bookings for job in reversed(snapshot.waiting)):
        return False
    now, waiting = snapshot.time, {job.id for job in snapshot.waiting}
    running = {attempt.job.id for attempt in snapshot.running}
    up = {node.name for node in snapshot.nodes if node.state == "up"}

    def is_on_time(job_id: str, booking: Booking | None) -> bool:
        if booking is None:
            return job_id in waiting
        if job_id in waiting:
            return now < booking.start + step and up.issuperset(booking.nodes)
        return now < booking.end if job_id in running else now > booking.end - step

    is_as_planned = running <= bookings.keys() and all(is_on_time(*pair) for pair in bookings.items())
    return is_as_planned and _are_credible(context)


def _are_credible(context: SchedulingContext) -> bool:
    """Where a run time is in doubt, every step is news, and keeping to a booking would idle GPUs."""
    snapshot, step = context.snapshot, context.settings.step_seconds
    ahead = [(job, booking) for job in snapshot.waiting if (booking := context.bookings[job.id])]
    booked_nodes = {node for _, booking in ahead for node in booking.nodes}

    def run_seconds() -> Iterator[tuple[float, float]]:
        for job, booking in ahead:
            yield booking.end - booking.start, context.safe_seconds(job)
        for attempt in snapshot.running:
            if (own := context.bookings[attempt.job.id]) and not booked_nodes.isdisjoint(own.nodes):
                age = snapshot.time - attempt.started
                yield (
                    own.end - attempt.started,
                    age + context.seconds_left(attempt, context.parameters.safe_quantile),
                )

    return bool(ahead) and all(
        safe <= step + (1 + context.parameters.booking_leeway) * booked for booked, safe in run_seconds()
    )


def in_booked_order(bookings: Bookings) -> Proposal:
    booked = {job_id: booking for job_id, booking in bookings.items() if booking}
    order = sorted(booked, key=lambda job_id: booked[job_id].start)
    return Proposal(tuple(dict.fromkeys([*order, *bookings])), {j: booked[j].gpus for j in order})


def as_booked(context: SchedulingContext, problem: Problem) -> Problem:
    """Step 0 is committed, and a waiting job with a booking goes where and when it was booked."""

    def pinned(job: Job) -> Job:
        if job.holding:
            return job
        if not (booking := context.bookings.get(job.id)):
            return replace(job, release_step=max(job.release_step, 1))
        step = round((booking.start - context.step_start) / context.settings.step_seconds)
        return replace(
            job,
            nodes=booking.nodes,
            release_step=max(step, 1),
            priority=job.priority * context.parameters.booked_priority,
        )

    services = tuple(
        replace(service, priority=service.priority * context.parameters.floor_priority)
        for service in problem.services
    )
    return replace(problem, services=services, jobs=tuple(map(pinned, problem.jobs)))


def not_booked_for(context: SchedulingContext, cluster: ClusterState, job: JobSpec) -> frozenset[str]:
    """The nodes that a job must leave alone. It may take its own within a step of its time, as they free."""
    own, step = context.bookings.get(job.id), context.settings.step_seconds
    is_due = own and own.start < context.snapshot.time + step
    return frozenset(cluster.free).difference(own.nodes if own and is_due else ())


def routes_of(context: SchedulingContext, published: Plan) -> dict[str, Route]:
    nodes = {service.name: Counter(map(node_of, service.gpus[1])) for service in published.services}
    ahead = slice(1, context.settings.horizon_steps)
    return {
        n.service.name: Route(nodes[n.service.name], tuple(n.firm[ahead].tolist())) for n in context.targets
    }


def floors_are_as_planned(context: SchedulingContext, routes: Mapping[str, Route]) -> bool:
    """Asked at the start of a step. A changed forecast of demand is news."""
    return all(
        (route := routes.get(target.service.name)) and tuple(target.firm[: len(route.floors)]) == route.floors
        for target in context.targets
    )


def make_way(context: SchedulingContext, cluster: ClusterState, routes: Mapping[str, Route]) -> None:
    """Move the services as planned, or a job that needs more than one step's swaps would never start."""
    for target in context.targets:
        service, holding = target.service, routes[target.service.name].nodes
        for node, gpus in holding.items():
            if (more := gpus - cluster.holdings.get(service.name, {}).get(node, 0)) > 0:
                cluster.grow(service, cluster.held(service) + more, avoid=cluster.free.keys() - {node})
        for node, gpus in list(cluster.holdings.get(service.name, {}).items()):
            fewer = cluster.held(service) - gpus + holding.get(node, 0)
            cluster.shrink(service, max(fewer, cluster.must_keep(service, int(target.firm[0]))), among=[node])
