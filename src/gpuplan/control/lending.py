"""Finding a job room in one pool, with GPUs that its services can spare if the free ones will not do."""

from collections.abc import Collection, Sequence

from gpuplan.control.headroom import Need
from gpuplan.control.ledger import Ledger, whole_replicas
from gpuplan.control.placement import find_block
from gpuplan.domain.workloads import GpusByNode


class Lender:
    """`recallable` loans are to jobs that may be stopped, so a service's `max_lent` does not limit them."""

    def __init__(self, ledger: Ledger, pool: str, needs: Sequence[Need], recallable: bool = False) -> None:
        self._ledger, self._pool, self._needs, self._recallable = ledger, pool, needs, recallable

    def spare(self) -> int:
        """The GPUs that neither jobs nor the services' floors claim."""
        above_floor = sum(self._ledger.held(need.service) - self._kept(need) for need in self._needs)
        return self._ledger.free_in(self._pool) + above_floor

    def clear_block(self, gpus: int, gpus_per_node: int | None, barred: Collection[str]) -> GpusByNode | None:
        """A block that is now free, or None with nothing changed."""
        ledger = self._ledger
        nodes = [node for node in ledger.pools[self._pool] if node.name not in barred]
        if block := find_block(nodes, ledger.free, gpus, gpus_per_node):
            return block
        room = dict(ledger.free)
        for need in self._needs:
            movable = whole_replicas(need.service, ledger.swaps_left(need.service))
            for node, held in ledger.holdings.get(need.service.name, {}).items():
                room[node] += min(held, movable)
        block = find_block(nodes, room, gpus, gpus_per_node, lambda node: (-ledger.free[node], room[node]))
        return block if block and self._vacate(block) else None

    def drain(self, nodes: Collection[str]) -> None:
        """Move the services off these nodes, as far as their floors and swap budgets allow."""
        ledger = self._ledger
        for need in self._needs:
            service, floor = need.service, int(need.floor[0])
            ledger.shrink(service, ledger.must_keep(service, floor), among=nodes)
            there = sum(ledger.holdings.get(service.name, {}).get(node, 0) for node in nodes)
            if there and (held := ledger.held(service)) >= floor:
                if service.warmup_minutes:
                    # The old replicas go in a later cycle, once the new ones serve.
                    ledger.grow(service, min(floor + there, service.max_gpus), avoid=nodes)
                else:
                    ledger.grow(service, held + min(there, ledger.swaps_left(service) // 2), avoid=nodes)
                    ledger.shrink(service, held, among=nodes)

    def _kept(self, need: Need) -> int:
        unlent = 0 if self._recallable else need.service.unlent_gpus
        return max(self._ledger.must_keep(need.service, int(need.floor[0])), unlent)

    def _vacate(self, block: GpusByNode) -> bool:
        ledger = self._ledger
        free, holdings = dict(ledger.free), {name: dict(held) for name, held in ledger.holdings.items()}
        unharmed = True
        for need in reversed(self._needs):
            service = need.service
            keep, budget = min(ledger.held(service), self._kept(need)), ledger.swaps_left(service)
            for node, gpus in block.items():
                missing = -whole_replicas(service, min(0, ledger.free[node] - gpus))
                if taken := min(missing, ledger.holdings.get(service.name, {}).get(node, 0)):
                    ledger.move(service, node, -taken)
                    budget -= taken
            if not service.warmup_minutes:  # A replica that moved would serve nothing for a while.
                ledger.grow(service, keep, avoid=block)
            unharmed &= budget >= 0 and ledger.held(service) >= keep
        if unharmed and all(ledger.free[node] >= gpus for node, gpus in block.items()):
            return True
        ledger.free, ledger.holdings = free, holdings
        return False
