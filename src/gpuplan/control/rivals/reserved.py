"""Rivals that keep every service at its peak, and differ only in the order of jobs."""

import math

from gpuplan.config.settings import Settings
from gpuplan.control.ledger import Ledger, whole_replicas
from gpuplan.control.memory import Memory
from gpuplan.control.placement import find_block
from gpuplan.control.policy import Decision
from gpuplan.control.rivals.scaling import decide, scale_services
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.snapshot import Snapshot
from gpuplan.domain.units import Instant
from gpuplan.domain.workloads import GpusByNode, Submission

# A job with no time limit is given this quantile of its forecast, as a careful user would ask.
LIMIT_QUANTILE = 0.9


def fifo(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Decision:
    """Start jobs strictly in order of submission."""
    ledger = _beside_peaks(settings, snapshot, memory)
    for job in snapshot.waiting:
        if ledger.admission.allows(job, job.gpus) and not ledger.try_to_start(job):
            break
    return decide(settings, snapshot, memory, ledger)


def first_fit(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Decision:
    """Start jobs in order of submission, skipping those that are blocked."""
    ledger = _beside_peaks(settings, snapshot, memory)
    ledger.start_what_fits(snapshot.waiting)
    return decide(settings, snapshot, memory, ledger)


def shortest_first(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Decision:
    """First fit, in order of forecast GPU time over priority."""
    ledger = _beside_peaks(settings, snapshot, memory)
    idle = sum(ledger.free.values())
    fitting = [job for job in snapshot.waiting if job.gpus <= idle]
    fitting.sort(key=lambda job: job.gpus * forecasts.run_times[job.id].quantile(0.5) / job.priority)
    ledger.start_what_fits(fitting)
    return decide(settings, snapshot, memory, ledger)


def backfill(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Decision:
    """The first blocked job books nodes; later ones may pass it if their time limits cannot delay it."""
    ledger = _beside_peaks(settings, snapshot, memory)
    idle = sum(ledger.free.values())
    booked: GpusByNode = {}
    due = math.inf
    no_room = set()
    for job in sorted(snapshot.waiting, key=lambda job: -job.priority) if idle else ():
        if (booked and job.gpus > idle) or not ledger.admission.allows(job, job.gpus):
            continue
        in_the_way = bool(booked) and snapshot.time + _limit(forecasts, job) > due
        if (shape := (ledger.shape_of(job), in_the_way)) in no_room:
            continue
        if block := ledger.free_block(job, booked if in_the_way else ()):
            ledger.start(job, block)
            idle -= job.gpus
            continue
        no_room.add(shape)
        if not booked:
            booked, due = _book(ledger, forecasts, job)
    return decide(settings, snapshot, memory, ledger)


def _beside_peaks(settings: Settings, snapshot: Snapshot, memory: Memory) -> Ledger:
    """After a failure the swap cap slows a service's return. No job may take what it is still owed."""
    ledger = scale_services(settings, snapshot, memory)
    for service in settings.services:
        owed = service.max_gpus - ledger.held(service)
        for node in ledger.nodes_to_grow_on(service) if owed > 0 else ():
            gpus = whole_replicas(service, min(owed, ledger.free[node]))
            ledger.free[node] -= gpus
            owed -= gpus
    return ledger


def _limit(forecasts: Forecasts, job: Submission, age: float = 0.0) -> float:
    return job.limit_seconds or forecasts.run_times[job.id].quantile(LIMIT_QUANTILE, age)


def _book(ledger: Ledger, forecasts: Forecasts, job: Submission) -> tuple[GpusByNode, Instant]:
    """The first block to come free if every running job lasts to its limit, and when."""
    state, room = ledger.outcome(), dict(ledger.free)
    unfit = ledger.admission.unfit(job)
    ends = [(a.started + _limit(forecasts, a.job, state.time - a.started), a.nodes) for a in state.running]
    for end, nodes in sorted(ends, key=lambda pair: pair[0]):
        room.update({node: room[node] + gpus for node, gpus in nodes.items()})
        for pool in ledger.pools_for(job):
            usable = [node for node in ledger.pools[pool] if node.name not in unfit]
            if block := find_block(usable, room, job.gpus, job.gpus_per_node):
                return block, end
    return {}, math.inf
