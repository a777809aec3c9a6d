"""When services gain GPUs. They give them up only to a job or a service that needs them."""

from collections.abc import Collection

from gpuplan.control.ledger import Ledger
from gpuplan.control.lending import Lender
from gpuplan.control.outlook import Outlook


def restore_floors(outlook: Outlook, ledger: Ledger, reserved_nodes: Collection[str]) -> None:
    """Before any job starts, in order of priority: from free GPUs, others' surplus, then reserved nodes."""
    for need in outlook.needs:
        service, floor = need.service, int(need.floor[0])
        ledger.shrink(service, service.max_gpus)
        ledger.grow(service, floor, avoid=reserved_nodes)
        for other in reversed(outlook.needs_in(service.pool)):
            while other is not need and ledger.can_grow(service, floor):
                held = ledger.held(other.service)
                kept = ledger.must_keep(other.service, int(other.floor[0]))
                ledger.shrink(other.service, max(held - other.service.replica_gpus, kept))
                ledger.grow(service, floor, avoid=reserved_nodes)
                if ledger.held(other.service) == held:
                    break
        ledger.grow(service, floor)


def leave_for_maintenance(outlook: Outlook, ledger: Ledger) -> None:
    """Move replicas off nodes that are about to close, if the pool has any that stay open."""
    leaving = ledger.admission.leaving
    for pool, nodes in ledger.pools.items() if leaving else ():
        if any(node.name not in leaving for node in nodes):
            Lender(ledger, pool, outlook.needs_in(pool)).drain(leaving)


def hand_over_idle(outlook: Outlook, ledger: Ledger, reserved_nodes: Collection[str]) -> None:
    """Once a step, GPUs that no job took go to the services, as far as they could conceivably need them."""
    for need in outlook.needs:
        ledger.grow(need.service, need.comfort, avoid=ledger.admission.leaving.union(reserved_nodes))
