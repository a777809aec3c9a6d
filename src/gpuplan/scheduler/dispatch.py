"""Starting jobs, in the standing order, on GPUs that are free now and that the services can do without."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuplan.model.jobs import JobSpec
from gpuplan.model.plan import Proposal
from gpuplan.model.problem import doublings
from gpuplan.model.units import Floats
from gpuplan.scheduler.bookings import not_booked_for
from gpuplan.scheduler.cluster_state import ClusterState
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.lending import Lender
from gpuplan.scheduler.queue import Queue
from gpuplan.scheduler.reservations import may_backfill
from gpuplan.scheduler.state import Reservation


def dispatch(
    context: SchedulingContext,
    cluster: ClusterState,
    standing: Proposal,
    reserved: Mapping[str, Reservation],
    only: str | None = None,
) -> None:
    queue = Queue(context)
    in_order = [(queue.jobs[index], queue.worth[index]) for index in queue.order(standing)]
    if only is not None:
        in_order = [(job, worth) for job, worth in in_order if job.id == only]
    hardware = map(context.settings.pool, cluster.pools)
    for pool in (best.name for best in sorted(hardware, key=lambda pool: (-pool.speed, pool.price or 0))):
        waiting = [
            (job, worth) for job, worth in in_order if job.may_use(pool) and job.id not in cluster.started
        ]
        _PoolDispatch(context, cluster, pool, reserved.get(pool)).run(waiting, standing.sizes)


@dataclass(frozen=True, slots=True)
class _Bid:
    """A job, what starting it now is worth, and its chance of still running in each period of risk."""

    job: JobSpec
    gpus: int
    worth: float
    alive: Floats


class _PoolDispatch:
    def __init__(
        self, context: SchedulingContext, cluster: ClusterState, pool: str, reservation: Reservation | None
    ) -> None:
        self._context, self._cluster, self._pool, self._reservation = context, cluster, pool, reservation
        self._lender = Lender(cluster, pool, context.targets_in(pool))
        self._recallable = Lender(cluster, pool, context.targets_in(pool), recallable=True)
        self._spare = self._recallable.spare()
        self._unlent = self._spare - self._lender.spare()
        self._no_room: set[tuple[Lender, int, int | None, frozenset[str]]] = set()

    def run(self, waiting: Sequence[tuple[JobSpec, float]], sizes: Mapping[str, int]) -> None:
        owner_id = self._reservation and self._reservation.job_id
        wanting = [(job, worth) for job, worth in waiting if job.gpus <= self._spare or job.id == owner_id]
        if not wanting or self._spare <= 0:
            return
        self._risk = self._context.risk_in(self._pool)
        bids = self._bids(wanting, sizes)
        ceiling = float("inf")
        if owner := next((bid for bid in bids if bid.job.id == owner_id), None):
            bids = [bid for bid in bids if bid is not owner]
            ceiling = self._serve_owner(owner)
        # Each start only raises the price of the next, so a job that is too risky now is not asked again.
        prices = self._risk.prices([bid.gpus for bid in bids], [bid.alive for bid in bids])
        borrowers = []
        for bid, price in zip(bids, prices, strict=True):
            if price > (most := min(bid.worth, ceiling)):
                continue
            if bid.gpus > self._cluster.admission.quota_left(bid.job.team):
                borrowers.append((bid, most))
            else:
                self._try_to_start(bid, most)
        for bid, most in borrowers:
            self._try_to_start(bid, most)

    def _bids(self, waiting: Sequence[tuple[JobSpec, float]], sizes: Mapping[str, int]) -> list[_Bid]:
        jobs = [job for job, _ in waiting]
        gpus = [self._size(job, sizes.get(job.id, job.gpus)) for job in jobs]
        alive = self._context.alive_if_started(jobs, gpus, self._pool)
        return [_Bid(job, gpus[row], worth, alive[row]) for row, (job, worth) in enumerate(waiting)]

    def _size(self, job: JobSpec, planned: int) -> int:
        """The planned size, unless waiting for it would leave the job's smallest size idle."""
        fewest = self._context.fewest_gpus(job, self._pool)
        if planned == fewest or planned > self._spare or planned not in doublings(fewest, job.max_gpus):
            return fewest
        return planned if self._cluster.free_block(job, gpus=planned) else fewest

    def _serve_owner(self, owner: _Bid) -> float:
        """Start the reservation's job or make way for it. Returns the most risk that any other may take."""
        assert self._reservation
        parameters = self._context.parameters
        late = self._context.snapshot.time - self._reservation.due
        worth = owner.worth * 2 ** min(
            max(late, 0) / parameters.late_doubling, parameters.most_late_doublings
        )
        if self._try_to_start(owner, worth):
            self._reservation = None
            return float("inf")
        self._lender.drain(self._reservation.nodes)
        alive = self._context.alive_if_started([owner.job], [owner.gpus], self._pool, max(-late, 0))
        self._risk.add([owner.gpus], alive)
        return float(parameters.share_of_owners_risk * worth)

    def _try_to_start(self, bid: _Bid, most_risk: float) -> bool:
        may_stop = self._context.settings.may_stop(bid.job)
        lender, spare = (
            (self._recallable, self._spare) if may_stop else (self._lender, self._spare - self._unlent)
        )
        if bid.gpus > spare or not self._cluster.admission.allows(bid.job, bid.gpus):
            return False
        shape = (bid.gpus, bid.job.gpus_per_node, self._barred(bid))
        if (lender, *shape) in self._no_room or self._risk.prices([bid.gpus], [bid.alive])[0] > most_risk:
            return False
        if not (block := lender.clear_block(*shape)):
            self._no_room.add((lender, *shape))
            return False
        self._cluster.start(bid.job, block)
        self._risk.add([bid.gpus], bid.alive[None, :])
        self._spare -= bid.gpus
        return True

    def _barred(self, bid: _Bid) -> frozenset[str]:
        context, job, held = self._context, bid.job, self._reservation
        if context.bookings:
            return self._cluster.admission.barred(job, 0) | not_booked_for(context, self._cluster, job)
        pace = context.pace(job, bid.gpus, self._pool)
        barred = self._cluster.admission.barred(
            job, context.safe_seconds(job, pace) if context.snapshot.maintenance else 0
        )
        if held and held.job_id != job.id and not may_backfill(context, job, held):
            return barred.union(held.nodes)
        return barred
