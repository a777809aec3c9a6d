"""Starting jobs, in the standing order, on GPUs that are free now and that the services can do without."""

from collections.abc import Mapping

import numpy as np

from gpuplan.control.ledger import Ledger
from gpuplan.control.lending import Lender
from gpuplan.control.memory import Reservation
from gpuplan.control.outlook import Outlook
from gpuplan.control.queue import Queue
from gpuplan.control.reservations import may_backfill
from gpuplan.domain.plan import Proposal
from gpuplan.domain.problem import doublings
from gpuplan.domain.workloads import Submission

HOLD = "comfort"
RESERVE_RISK = True


def dispatch(
    outlook: Outlook, ledger: Ledger, standing: Proposal, reserved: Mapping[str, Reservation]
) -> None:
    """Services come first, up to their floors; then jobs; and what is still idle goes back to the services."""
    reserved_nodes = {node for reservation in reserved.values() for node in reservation.nodes}
    for avoid in (reserved_nodes, ()):
        for need in outlook.needs:
            ledger.grow(need.service, int(need.floor[0]), avoid)
    if outlook.snapshot.waiting:
        queue = Queue(outlook)
        order = queue.order(standing)
        for pool in ledger.pools:
            _PoolDispatch(outlook, ledger, pool, reserved.get(pool)).run(queue, order, standing.sizes)
    if outlook.snapshot.time == outlook.step_start:
        for need in outlook.needs:
            if HOLD == "comfort":
                ledger.grow(need.service, need.comfort, reserved_nodes)
            if HOLD == "eager":
                ledger.grow(need.service, need.comfort, reserved_nodes)
                ledger.shrink(need.service, need.comfort)
            if HOLD == "max":
                ledger.grow(
                    need.service,
                    min(need.service.max_gpus, ledger.held(need.service) + need.service.swap_cap // 2),
                    reserved_nodes,
                )


class _PoolDispatch:
    def __init__(self, outlook: Outlook, ledger: Ledger, pool: str, reservation: Reservation | None) -> None:
        self.outlook, self.ledger, self.pool, self.reservation = outlook, ledger, pool, reservation
        self.lender = Lender(ledger, pool, outlook.needs_in(pool))

    def run(self, queue: Queue, order: list[int], sizes: Mapping[str, int]) -> None:
        spare = self.lender.spare()
        owner = self.reservation.job_id if self.reservation else None
        candidates = [
            index
            for index in order
            if ((job := queue.jobs[index]).gpus <= spare or job.id == owner)
            and (not job.pools or self.pool in job.pools)
            and job.id not in self.ledger.started
        ]
        if not candidates or spare <= 0:
            return
        candidates.sort(key=lambda index: queue.jobs[index].id != owner)
        jobs = [queue.jobs[index] for index in candidates]
        gpus = np.array([self._size(job, sizes, spare) for job in jobs], dtype=float)
        worth = queue.worth[candidates]
        risk = self.outlook.risk_in(self.pool)
        alive = self.outlook.alive_if_started(jobs, gpus)
        # Each start only raises the price of the next, so a job that is too risky now need not be asked again.
        affordable = risk.price(gpus, alive) <= worth if risk else np.ones(len(jobs), dtype=bool)
        no_room = set()
        for row in np.flatnonzero(affordable).tolist():
            job, size, alone = jobs[row], int(gpus[row]), slice(row, row + 1)
            barred = self._barred(job)
            shape = (size, job.gpus_per_node, barred)
            usable = spare - sum(self.ledger.free[node] for node in barred) * 0
            if job.id != owner and (size > usable or shape in no_room):
                continue
            if risk and risk.price(gpus[alone], alive[alone])[0] > worth[row]:
                continue
            block = self.lender.clear_block(*shape) if size <= spare else None
            if block:
                self.ledger.start(job, block)
                spare -= size
                if job.id == owner:
                    self.reservation = None
            else:
                no_room.add(shape)
                if job.id == owner and self.reservation:
                    self.lender.drain(self.reservation.nodes)
            if risk and (block or (job.id == owner and RESERVE_RISK)):
                risk.add(gpus[alone], alive[alone])

    def _barred(self, job: Submission) -> tuple[str, ...]:
        held = self.reservation
        return (
            held.nodes if held and held.job_id != job.id and not may_backfill(self.outlook, job, held) else ()
        )

    def _size(self, job: Submission, sizes: Mapping[str, int], spare: int) -> int:
        size = sizes.get(job.id, job.gpus)
        return size if size <= spare and size in doublings(job.gpus, job.max_gpus) else job.gpus
