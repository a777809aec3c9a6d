"""How many GPUs each service is lending at one instant."""

from collections.abc import Mapping

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.model.snapshot import Snapshot
from gpuplan.storage.control import Loan
from gpuplan.storage.state_folder import OperatingMode


def lent_now(settings: Settings, snapshot: Snapshot, mode: OperatingMode) -> dict[str, Loan]:
    """Each service's held, freed and lent GPUs. It does not read the snapshot's waiting jobs.

    A freed GPU is lent only if its pool's jobs hold more than would fit beside the services' peaks. The
    pool's services share the credit in proportion to what they freed.
    """
    services = [service for service in settings.services if service.name in snapshot.holdings]
    held = {service.name: sum(snapshot.holdings[service.name].values()) for service in services}
    applied = [s for s in services if mode == "apply" and (s.apply or not settings.managers)]
    freed, lent = dict.fromkeys(held, 0), dict.fromkeys(held, 0)
    for pool in {service.pool for service in applied}:
        nodes = {node.name: node.gpus for node in snapshot.nodes if node.pool == pool}
        jobs = [attempt.nodes for attempt in snapshot.running if not attempt.terminating]
        by_jobs, by_services = (
            sum(gpus for block in blocks for node, gpus in block.items() if node in nodes)
            for blocks in (jobs, snapshot.holdings.values())
        )
        room = max(sum(nodes.values()) - by_services, 0)
        below_peak = {s.name: max(s.max_gpus - held[s.name], 0) for s in applied if s.pool == pool}
        # Services' peaks may add up to more than their pool has.
        all_freed = min(sum(below_peak.values()), room)
        freed |= (own := _shared_out(all_freed, below_peak))
        lent |= _shared_out(min(max(by_jobs - (room - all_freed), 0), all_freed), own)

    def loan(service: ServiceSettings) -> Loan:
        name, state = service.name, snapshot.services.get(service.name)
        placed = state.placed_gpus if state else held[name]
        return Loan(service in applied, service.max_gpus, held[name], placed, freed[name], lent[name])

    return {service.name: loan(service) for service in services}


def _shared_out(gpus: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Whole GPUs that add up to `gpus`, in proportion to the weights."""
    shares, weight_left = {}, sum(weights.values())
    for name, weight in weights.items():
        shares[name] = round(gpus * weight / weight_left) if weight else 0
        gpus, weight_left = gpus - shares[name], weight_left - weight
    return shares
