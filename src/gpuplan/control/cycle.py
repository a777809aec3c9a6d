"""The cycle: a snapshot, forecasts and memory in; a plan, actions and memory out. No clock, and no I/O."""

from dataclasses import replace

from gpuplan.config.settings import Settings
from gpuplan.control.bookings import (
    as_booked,
    book,
    floors_are_as_planned,
    in_booked_order,
    make_way,
    routes_of,
    still_hold,
)
from gpuplan.control.dispatch import dispatch
from gpuplan.control.fair_share import record_usage
from gpuplan.control.ledger import Ledger
from gpuplan.control.memory import Memory
from gpuplan.control.outlook import Outlook
from gpuplan.control.penalty import record_step
from gpuplan.control.policy import Decision
from gpuplan.control.problem import build_problem
from gpuplan.control.promises import promises
from gpuplan.control.queue import Queue
from gpuplan.control.reclaiming import reclaim_for_quotas, reclaim_for_services
from gpuplan.control.reservations import claim_quotas, reserve
from gpuplan.control.scaling import hand_over_idle, leave_for_maintenance, restore_floors
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.plan import Plan, Proposal, proposal_of
from gpuplan.domain.problem import Problem
from gpuplan.domain.snapshot import Snapshot
from gpuplan.planning.planner import build_within, plan

SEARCH_MOVES = 50
# Half of all run times are off by a factor of two, so a small gain on paper is none.
# This is a share of what the whole queue is worth.
CLEAR_GAIN = 0.02


def cycle(
    settings: Settings,
    snapshot: Snapshot,
    forecasts: Forecasts,
    memory: Memory,
    proposal: Proposal | None = None,
    publish: bool = False,
) -> Decision:
    """Plan afresh in a new step or when given a proposal. Otherwise only dispatch from the standing order.

    With `publish`, even a dispatch comes with a plan of what follows from it.
    """
    is_new_step = memory.step_start != settings.step_start(snapshot.time)
    replanning = is_new_step or proposal is not None
    memory = _enter_step(settings, snapshot, forecasts, memory)
    outlook = Outlook(settings, snapshot, forecasts, memory)
    ledger = Ledger(settings, snapshot, memory.swaps_spent, memory.warming)
    claim_quotas(outlook, ledger.admission)
    if replanning:
        memory = replace(
            memory,
            standing=memory.standing if memory.bookings else _search(outlook, memory, proposal or Proposal()),
            reservations=reserve(outlook, ledger.admission, memory.reservations),
        )
    waiting = {job.id for job in snapshot.waiting}
    reserved = {pool: held for pool, held in memory.reservations.items() if held.job_id in waiting}
    reserved_nodes = {node for held in reserved.values() for node in held.nodes}
    if memory.bookings and is_new_step:
        make_way(outlook, ledger, memory.routes)
    restore_floors(outlook, ledger, reserved_nodes)
    reclaim_for_services(outlook, ledger)
    leave_for_maintenance(outlook, ledger)
    if waiting:
        dispatch(outlook, ledger, _order(memory), reserved)
        reclaim_for_quotas(outlook, ledger, reserved)
    if replanning and not memory.bookings:
        hand_over_idle(outlook, ledger, reserved_nodes)
    warming = {service.name: cold for service in settings.services if (cold := ledger.warming(service))}
    memory = replace(memory, swaps_spent=ledger.swaps_spent(), warming=warming, reservations=reserved)
    if settings.teams:
        memory = replace(memory, usage=record_usage(settings, memory.usage, ledger.outcome()))
    if not (replanning or publish):
        return Decision(ledger.actions(), memory)
    return _publish(Outlook(settings, ledger.outcome(), forecasts, memory), ledger, memory)


def propose(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Plan:
    """The full solve. It is slow, so it changes nothing: hand its proposal to a later `cycle`."""
    memory = _enter_step(settings, snapshot, forecasts, memory)
    outlook = Outlook(settings, snapshot, forecasts, memory)
    return plan(
        build_problem(outlook, memory.swaps_spent),
        "full",
        time_limit=settings.planning.time_limit_seconds,
        proposal=Queue(outlook).proposal(Proposal()),
    )


def _enter_step(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Memory:
    """Renew what lasts for a step, and drop the bookings if anything is new."""
    step_start = settings.step_start(snapshot.time)
    if is_new_step := memory.step_start != step_start:
        records = record_step(settings, memory.records, snapshot.readings)
        memory = replace(memory, step_start=step_start, swaps_spent={}, records=records)
    if not memory.bookings:
        return memory
    outlook = Outlook(settings, snapshot, forecasts, memory)
    is_news = memory.reservations or (is_new_step and not floors_are_as_planned(outlook, memory.routes))
    return replace(memory, bookings={}) if is_news or not still_hold(outlook) else memory


def _order(memory: Memory) -> Proposal:
    return in_booked_order(memory.bookings) if memory.bookings else memory.standing


def _search(outlook: Outlook, memory: Memory, start_from: Proposal) -> Proposal:
    """The order that the search finds, or none if it does not clearly beat the order of urgency."""
    if not outlook.snapshot.waiting:
        return Proposal()
    problem, queue = _without_stops(build_problem(outlook, memory.swaps_spent)), Queue(outlook)
    plain = plan(problem, proposal=queue.proposal(Proposal()), moves=0)
    found = plan(problem, proposal=queue.proposal(start_from), moves=SEARCH_MOVES)
    is_clear = found.objective - plain.objective > CLEAR_GAIN * queue.worth.sum()
    return proposal_of(found) if is_clear else Proposal()


def _without_stops(problem: Problem) -> Problem:
    """Trying stops is slow, and an order of jobs could not express them."""
    jobs = (replace(job, checkpointable=False) if job.checkpointable else job for job in problem.jobs)
    return replace(problem, jobs=tuple(jobs))


def _publish(after: Outlook, ledger: Ledger, memory: Memory) -> Decision:
    """Plan the rest of the horizon around what was really committed, so that step 0 tells the truth."""
    no_swaps_left = {service.name: service.swap_cap for service in after.settings.services}
    problem = build_problem(after, no_swaps_left)
    published = build_within(problem, as_booked(after, problem), Queue(after).proposal(_order(memory)))
    warnings = [forecast.warning for forecast in after.forecasts.demand.values() if forecast.warning]
    warnings += after.forecasts.warnings
    memory = replace(
        memory,
        promises=promises(after, published),
        bookings=book(after, problem, published),
        routes=routes_of(after, published),
    )
    return Decision(ledger.actions(), memory, problem, published, (*warnings, *published.warnings))
