"""A rival that scales services on present demand, and kills jobs to get their GPUs back."""

import math

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.control.memory import Memory
from gpuplan.control.policy import Decision
from gpuplan.control.rivals.scaling import decide, scale_services
from gpuplan.domain.forecasts import Forecasts
from gpuplan.domain.snapshot import Snapshot

TARGET_UTILIZATION = 0.7


def reactive(settings: Settings, snapshot: Snapshot, forecasts: Forecasts, memory: Memory) -> Decision:
    """First fit on what is free. It reads only the current step of demand, and kills the youngest jobs."""

    def target(service: ServiceSettings) -> int:
        wanted = forecasts.demand[service.name].quantiles[0, 0] / TARGET_UTILIZATION
        gpus = math.ceil(wanted / service.replica_gpus) * service.replica_gpus
        return min(max(gpus, service.min_gpus), service.max_gpus)

    ledger = scale_services(settings, snapshot, memory, target)
    owed = 0
    for service in settings.services:
        nodes = {node.name for node in ledger.pools.get(service.pool, ())}
        for attempt in reversed(snapshot.running):
            if not ledger.can_grow(service, target(service)):
                break
            if attempt.job.id not in ledger.stopped and not nodes.isdisjoint(attempt.nodes):
                ledger.stop(attempt)
                ledger.grow(service, target(service))
        owed += max(0, target(service) - ledger.held(service))
    # While the swap cap holds a service back, a job started now would only be killed in the next step.
    if not owed:
        ledger.start_what_fits(snapshot.waiting)
    return decide(settings, snapshot, memory, ledger)
