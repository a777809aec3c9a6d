"""When services gain GPUs. They give them up only to a job or a service that needs them."""

from collections.abc import Collection

from gpuplan.control.ledger import Ledger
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


def hand_over_idle(outlook: Outlook, ledger: Ledger, reserved_nodes: Collection[str]) -> None:
    """Once a step, GPUs that no job took go to the services, as far as they could conceivably need them."""
    for need in outlook.needs:
        ledger.grow(need.service, need.comfort, avoid=reserved_nodes)
