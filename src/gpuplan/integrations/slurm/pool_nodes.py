"""The pools' nodes on Slurm. A machine is a node for its whole GPUs, each MIG profile, and its shards.

A machine's whole GPUs are planned as if they were all of one type. If one cycle promises a GPU both whole and
in shards, Slurm starts one job, and the other is withdrawn and tried again.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.integrations.slurm.jobs import SlurmJob
from gpuplan.integrations.slurm.nodes import SlurmNode
from gpuplan.model.cluster import Node
from gpuplan.model.gpu_units import WHOLE, GpuUnit


class PoolNodes:
    """The nodes of Slurm's pools, by their names in a snapshot. `of_slurm` has them as Slurm names them.

    A `spot` node that has been told to drain is `interrupted`.
    """

    def __init__(self, settings: Settings, nodes: Sequence[SlurmNode]) -> None:
        node_pools = NodePools(settings, "slurm")
        self.in_pools: dict[str, Node] = {}
        self.of_slurm: list[SlurmNode] = []
        self.warnings: list[str] = []
        self._names: dict[str, dict[GpuUnit, str]] = {}
        self._devices, units = Counter[str](), Counter[str]()
        for node in (node for node in nodes if not node.unit.sharing):
            self._devices[node.name] += node.gpus
            units[node.name] += 1
        for node in (node for node in nodes if node.gpus):
            is_alone = units[node.name] == 1
            if pooled := node_pools.node(node.name, node.gpus, node.gpu_type, node.unit, is_alone=is_alone):
                room = replace(pooled, cpus=node.cpus, memory_gb=node.memory_gb, state=node.state)
                self.in_pools[pooled.name] = room
                self._names.setdefault(node.name, {})[node.unit] = pooled.name
                self.of_slurm.append(node)
            elif not node.unit.sharing:
                self.warnings.append(f"Slurm's node {node.name} is in no pool; add it to nodes.")
        self.spot = {name for name, node in self.in_pools.items() if node_pools.is_spot(node.pool)}
        draining = (self.name_of(node) for node in self.of_slurm if node.is_told_to_drain)
        self.interrupted = frozenset(self.spot.intersection(draining))

    def name_of(self, node: SlurmNode) -> str:
        return self._names[node.name][node.unit]

    def on(self, machine: str) -> list[str]:
        """The nodes that a machine is."""
        return list(self._names.get(machine, {}).values())

    def for_job(self, job: SlurmJob, machine: str) -> str:
        """The machine's node that has what the job asks for. If it has none, the name is of no node."""
        names = self._names.get(machine, {})
        stand_ins = (name for unit, name in names.items() if job.unit == WHOLE and not unit.sharing)
        return names.get(job.unit) or next(stand_ins, f"{machine}@")

    def held_by(self, job: SlurmJob) -> dict[str, int]:
        """A running job's GPUs by node."""
        held: dict[str, int] = {}
        for machine, gpus in job.nodes.items():
            names = self._names.get(machine, {})
            given = {names[gres.unit]: gres.gpus for gres in job.given.get(machine, ()) if gres.unit in names}
            held |= given if job.given else {self.for_job(job, machine): gpus}
        return held

    def working(self, jobs: Sequence[SlurmJob]) -> dict[str, Node]:
        """The nodes that work. A GPU is given out whole or in shards, so each takes from the other."""
        shared, whole = defaultdict[str, set[int]](set), Counter[str]()
        for job in jobs:
            for machine, indices in job.shared_gpus.items():
                shared[machine] |= indices
            if job.nodes and not job.sharing:
                whole.update(job.nodes)
        working = {}
        for node in (node for node in self.of_slurm if node.state != "failed"):
            pooled, devices = self.in_pools[self.name_of(node)], self._devices[node.name] or 1
            if not node.unit.sharing:
                is_first = pooled.name == self.on(node.name)[0]
                pooled = replace(pooled, gpus=node.gpus - is_first * len(shared[node.name]))
            elif (left := node.gpus * (devices - whole[node.name]) // devices) > 0:
                pooled = replace(pooled, gpus=left)
            else:  # Without the node, its jobs would be told that they can never fit.
                pooled = replace(pooled, state="drained")
            if pooled.gpus > 0:
                working[pooled.name] = pooled
        return working
