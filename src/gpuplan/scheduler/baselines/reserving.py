"""The baselines that keep every service at its peak, and differ only in the order of jobs."""

from collections.abc import Callable, Collection, Sequence

from gpuplan.model.jobs import Attempt, GpusByNode, JobSpec
from gpuplan.model.placement import find_block
from gpuplan.model.units import Instant
from gpuplan.scheduler.baselines.turn import Turn, baseline
from gpuplan.scheduler.state import Policy


@baseline
def fifo(turn: Turn) -> None:
    """Start each pool's jobs strictly in order of submission. A blocked job closes every pool it may use."""
    _reserve_peaks(turn)
    unblocked = {pool for pool in turn.pools if turn.free_in(pool) > 0}
    for job in turn.snapshot.waiting:
        if not unblocked:
            break
        if (job.pools and unblocked.isdisjoint(job.pools)) or not turn.admission.allows(job, job.gpus):
            continue
        if len(job.pools) == 1 and job.gpus > turn.free_in(job.pools[0]):  # The usual case, told quickly.
            unblocked.remove(job.pools[0])
        elif block := turn.free_block(job, turn.nodes_in(turn.pools.keys() - unblocked)):
            turn.start(job, block)
        else:
            unblocked -= turn.usable_pools(job)


@baseline
def first_fit(turn: Turn) -> None:
    """Start jobs in order of submission, skipping those that are blocked."""
    _reserve_peaks(turn)
    turn.start_what_fits(turn.few_enough(turn.snapshot.waiting))


@baseline
def shortest_first(turn: Turn) -> None:
    """First fit, in order of forecast GPU time over priority."""
    _reserve_peaks(turn)
    turn.start_shortest_first()


def first_fit_in(order: Callable[[Turn, list[JobSpec]], Sequence[JobSpec]]) -> Policy:
    """First fit, in the order that a function gives the jobs that are ready.

    It is not asked while there are too few free GPUs for any of them.
    """

    def decide(turn: Turn) -> None:
        _reserve_peaks(turn)
        if any(map(turn.admission.is_ready, turn.few_enough(turn.snapshot.waiting))):
            turn.start_what_fits(order(turn, list(filter(turn.admission.is_ready, turn.snapshot.waiting))))

    return baseline(decide)


@baseline
def backfill(turn: Turn) -> None:
    """Backfill in order of priority, and then of submission."""
    _backfill(turn, lambda job: -job.priority)


def backfill_in(order: Sequence[str]) -> Policy:
    """Backfill in this order, which has every waiting job."""
    places = {job_id: place for place, job_id in enumerate(order)}
    return baseline(lambda turn: _backfill(turn, lambda job: places[job.id]))


def _backfill(turn: Turn, place: Callable[[JobSpec], float]) -> None:
    """Each pool's first blocked job books nodes; later ones pass it if their time limits cannot delay it."""
    _reserve_peaks(turn)
    now, small = turn.snapshot.time, turn.few_enough(turn.snapshot.waiting)
    candidates = {job.id for job in small}
    # A booking changes nothing in a pool where no job could start.
    wanted = {pool for pools in {job.pools for job in small} for pool in pools or turn.pools}
    unbooked = set(turn.pools) & wanted
    bookings: list[tuple[GpusByNode, Instant]] = []
    no_room = set()
    for job in sorted(turn.snapshot.waiting, key=place) if small else ():
        may_book = not unbooked.isdisjoint(job.pools or unbooked)
        if not (may_book or job.id in candidates) or not turn.admission.allows(job, job.gpus):
            continue
        end = now + (job.limit_seconds or turn.forecast_limit(job)) if bookings else now
        booked = frozenset(node for nodes, due in bookings if end > due for node in nodes)
        if (shape := (turn.shape_of(job), booked)) in no_room:
            continue
        if block := turn.free_block(job, booked):
            turn.start(job, block)
            continue
        no_room.add(shape)
        if may_book and (booking := _book(turn, job, unbooked)):
            bookings.append(booking)
            unbooked.remove(turn.pool_of(booking[0]))


def _reserve_peaks(turn: Turn) -> None:
    """After a failure the swap cap slows a service's return. No job may take what it is still owed."""
    turn.scale_services(lambda service: service.max_gpus)
    for service in turn.services:
        owed = service.max_gpus - turn.held(service)
        for node, gpus in turn.places_for(service, owed).items() if owed > 0 else ():
            turn.free[node] -= gpus


def _book(turn: Turn, job: JobSpec, pools: Collection[str]) -> tuple[GpusByNode, Instant] | None:
    """The first block of these pools to come free if every running job lasts to its limit, and when."""

    def end_of(attempt: Attempt) -> Instant:
        age = turn.snapshot.time - attempt.started
        return attempt.started + (attempt.job.limit_seconds or turn.forecast_limit(attempt.job, age))

    nodes = [node for node in turn.admission.rules.usable_nodes(job) if node.pool in pools]
    names, room = {node.name for node in nodes}, dict(turn.free)
    for attempt in sorted((a for a in turn.outcome().running if not names.isdisjoint(a.nodes)), key=end_of):
        room.update({node: room[node] + gpus for node, gpus in attempt.nodes.items()})
        if block := find_block(nodes, room, job.gpus, job.gpus_per_node):
            return block, end_of(attempt)
    return None
