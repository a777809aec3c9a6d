"""The report counts whole GPUs. This turns the slices of nodes, jobs and services into shares of those."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import pandas as pd

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.model.cluster import Node
from gpuplan.model.gpu_units import SLURM_SHARING, WHOLE, machine_of, name_with, unit_of


class GpuShares:
    """The whole GPUs of each pool and machine, and the pool and the share at which past work is billed.

    Slices with no pool of their own are billed in that of their cards. So are shards of GPUs that are also
    configured whole, since they add no capacity.
    """

    def __init__(self, settings: Settings, nodes: Sequence[Node]) -> None:
        self._node_pools = NodePools(settings, None)
        self._pools = self._node_pools.pools
        sharded = {pool for pool in self._pools if self._node_pools.unit(pool).sharing in SLURM_SHARING}
        self._hosts = {
            machine_of(node.name): node.pool for node in reversed(nodes) if node.pool not in sharded
        }
        again = [node for node in nodes if node.pool in sharded and machine_of(node.name) in self._hosts]
        self._billed_in = {node.pool: self._hosts[machine_of(node.name)] for node in again}
        self._sharded = sharded
        mig = (node.name for node in reversed(nodes) if self._node_pools.unit(node.pool).profile)
        self._mig_nodes = {machine_of(name): name for name in mig}
        self.by_pool, self.by_machine = defaultdict[str, float](float), defaultdict[str, float](float)
        self.whole_nodes: list[Node] = []
        for node in nodes:
            if node.pool not in sharded or machine_of(node.name) not in self._hosts:
                gpus = node.gpus * (share := self._node_pools.share(node.pool, node.name))
                self.by_pool[node.pool] += gpus
                self.by_machine[machine_of(node.name)] += gpus
                self.whole_nodes += [node] if share == 1 else []
        self.of_node = cache(self._of_node)

    def of_pool(self, pool: str) -> float:
        return self._node_pools.share(pool)

    def of_sample(self, machine: str, is_mig: bool) -> tuple[str, float]:
        """The pool and the share of a sampled device. Of a machine's MIG profiles, it takes the first."""
        return self.of_node(self._mig_nodes.get(machine, machine) if is_mig else machine)

    def of_attempts(self, jobs: pd.DataFrame) -> pd.DataFrame:
        """The `pool` that each row is billed in, or "", and the `gpu_share` of each of its GPUs."""
        codes, places = pd.factorize(jobs["pool"].fillna("") + "\n" + jobs["ran_on"].fillna(""))
        found = [self._of_attempt(*place.rpartition("\n")[::2]) for place in places]
        pools, shares = np.array([pool for pool, _ in found], object), np.array([share for _, share in found])
        return pd.DataFrame({"pool": pd.array(pools[codes], "str"), "gpu_share": shares[codes]}, jobs.index)

    def _of_attempt(self, pool: str, ran_on: str) -> tuple[str, float]:
        pieces = [word.partition("=")[::2] for word in ran_on.split()] or [("", "")]
        billed = [self.of_node(node, pool) for node, _ in pieces]
        counts = [int(count[:9]) or 1 if count.isdecimal() else 1 for _, count in pieces]
        return billed[0][0], sum(n * share for n, (_, share) in zip(counts, billed, strict=True)) / sum(
            counts
        )

    def _of_node(self, name: str, recorded: str = "") -> tuple[str, float]:
        """The pool and the share of a node's GPUs, for a job whose pool was `recorded` as that."""
        node_pools, machine = self._node_pools, machine_of(name)
        unit = unit_of(name) if name else unit_of(recorded)
        node = node_pools.node(machine, 0, None, unit)
        is_recorded = recorded in self._pools and (unit == WHOLE or node_pools.unit(recorded).is_like(unit))
        pool = node.pool if node and (machine in self._hosts or not is_recorded) else recorded
        share = node_pools.share(pool, name_with(machine, unit))
        if pool in self._sharded:
            pool = self._hosts.get(machine) or (pool if pool in self.by_pool else self._billed_in[pool])
        billed = next((each for each in (pool, pool.rpartition("@")[0]) if each in self.by_pool), "")
        return next(iter(self.by_pool)) if len(self.by_pool) == 1 else billed, share


@lru_cache(maxsize=4)
def gpu_shares(settings: Settings) -> GpuShares:
    return GpuShares(settings, settings.cluster_nodes())
