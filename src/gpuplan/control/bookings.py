"""Keeping to the published plan for as long as nothing new happens, so that replanning puts nothing off."""

from collections.abc import Mapping
from dataclasses import replace

from gpuplan.control.ledger import Ledger
from gpuplan.control.memory import Booking
from gpuplan.control.outlook import Outlook
from gpuplan.domain.cluster import node_of
from gpuplan.domain.plan import Plan, Proposal
from gpuplan.domain.problem import Job, Problem
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.workloads import Submission

Bookings = Mapping[str, Booking | None]


def book(outlook: Outlook, problem: Problem, published: Plan) -> Bookings:
    step, jobs = outlook.settings.step_seconds, {job.id: job for job in problem.jobs}
    speeds = {node.name: problem.pool(node.pool).speed for node in problem.nodes}
    bookings: dict[str, Booking | None] = {}
    for entry in sorted(published.jobs, key=lambda entry: entry.start):
        nodes = tuple(dict.fromkeys(map(node_of, entry.gpus)))
        start = outlook.step_start + entry.start * step
        steps = problem.run_steps(jobs[entry.id], len(entry.gpus), speeds[nodes[0]])
        bookings[entry.id] = Booking(start, start + steps * step, nodes)
    return bookings | {job_id: None for job_id in jobs if job_id not in bookings}


def still_hold(bookings: Bookings, snapshot: Snapshot, step_seconds: float) -> bool:
    """Not after an arrival, a cancellation, a missed start, an overrun, an early end or a lost node."""
    now = snapshot.time
    if any(job.id not in bookings for job in reversed(snapshot.waiting)):
        return False
    waiting, running = {job.id for job in snapshot.waiting}, {a.job.id for a in snapshot.running}
    up = {node.name for node in snapshot.nodes if node.state == "up"}

    def is_on_time(job_id: str, booking: Booking | None) -> bool:
        if booking is None:
            return job_id in waiting
        if job_id in waiting:
            return now < booking.start + step_seconds and up.issuperset(booking.nodes)
        return now < booking.end if job_id in running else now > booking.end - step_seconds

    return running <= bookings.keys() and all(is_on_time(*pair) for pair in bookings.items())


def in_booked_order(bookings: Bookings, standing: Proposal) -> Proposal:
    booked = [(booking.start, job_id) for job_id, booking in bookings.items() if booking]
    order = [job_id for _, job_id in sorted(booked, key=lambda pair: pair[0])]
    return Proposal(tuple(dict.fromkeys([*order, *bookings])), standing.sizes)


def as_booked(outlook: Outlook, problem: Problem) -> Problem:
    """Each waiting job that has a booking may use only its nodes, and no earlier step."""

    def pinned(job: Job) -> Job:
        if job.holding or not (booking := outlook.bookings.get(job.id)):
            return job
        step = round((booking.start - outlook.step_start) / outlook.settings.step_seconds)
        return replace(job, nodes=booking.nodes, release_step=max(job.release_step, step))

    return replace(problem, jobs=tuple(map(pinned, problem.jobs))) if outlook.bookings else problem


def booked_by_others(outlook: Outlook, ledger: Ledger, job: Submission) -> frozenset[str]:
    """A job that is due takes its own nodes. Another may go early, but not where it would be in the way."""
    own, now = outlook.bookings.get(job.id), outlook.snapshot.time
    if own and own.start <= now:
        return frozenset(ledger.free).difference(own.nodes)
    until = now + outlook.safe_seconds(job)
    ahead = (
        outlook.bookings[o.id]
        for o in outlook.snapshot.waiting
        if o is not job and o.id not in ledger.started
    )
    return frozenset(node for booking in ahead if booking and booking.start < until for node in booking.nodes)
