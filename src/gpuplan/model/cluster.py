"""The cluster: its nodes and pools, their outages and maintenance, and the teams that share it."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from gpuplan.model.gpu_units import machine_of
from gpuplan.model.units import Instant

DEFAULT_POOL = "default"

# Work stays on a drained node, but none is added. A failed node holds nothing.
NodeState: TypeAlias = Literal["up", "drained", "failed"]

LEAST_WEIGHT = 0.25


@dataclass(frozen=True, slots=True)
class Pool:
    """Nodes of one GPU type.

    Jobs run `speed` times as fast here as their hours say. Run times in the history are taken to be those at
    speed 1, wherever the job ran. `price` is for one GPU-hour.
    """

    name: str
    speed: float = 1.0
    gpu_memory_gb: float | None = None
    price: float = 0.0

    def has_memory(self, gpu_memory_gb: float) -> bool:
        return self.gpu_memory_gb is None or gpu_memory_gb <= self.gpu_memory_gb


@dataclass(frozen=True, slots=True)
class Node:
    """One machine, or those of its GPUs that are cut into one unit (see `gpu_units`).

    A job's nodes share one `island` of fabric. `cpus` and `memory_gb` are for jobs; None is no limit.
    """

    name: str
    gpus: int
    pool: str = DEFAULT_POOL
    island: str = ""
    cpus: float | None = None
    memory_gb: float | None = None
    state: NodeState = "up"

    def gpu_names(self) -> list[str]:
        return [f"{self.name}/{index}" for index in range(self.gpus)]


def by_pool(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    pools: dict[str, list[Node]] = {}
    for node in nodes:
        pools.setdefault(node.pool, []).append(node)
    return pools


def nodes_by_gpu(nodes: Iterable[Node]) -> dict[str, Node]:
    return {gpu: node for node in nodes for gpu in node.gpu_names()}


def node_of(gpu: str) -> str:
    return gpu.rpartition("/")[0]


@dataclass(frozen=True, slots=True)
class Outage:
    """A time in which a node is down without warning."""

    node: str
    start: Instant
    end: Instant


@dataclass(frozen=True, slots=True)
class Maintenance:
    """An announced window in which these nodes take no work, from `start` up to `end`."""

    name: str
    start: Instant
    end: Instant
    nodes: tuple[str, ...]

    def on_whole_machines(self, nodes: Iterable[Node]) -> "Maintenance":
        """The window, on any of these nodes too that are slices of a machine that it names."""
        named = set(self.nodes)
        more = (node.name for node in nodes if node.name not in named and machine_of(node.name) in named)
        return replace(self, nodes=(*self.nodes, *more))

    def overlaps(self, start: Instant, end: Instant) -> bool:
        """Whether a run would be under way in it. One that ends just as it opens is not."""
        return start < self.end and (self.start < end or self.start <= start)


@dataclass(frozen=True, slots=True)
class Team:
    """A group of users who share a quota.

    It is owed `quota` GPUs and may `borrow` more. `used` is its past GPU-hours, decayed.
    """

    name: str
    quota: int | None = None
    borrow: int = 0
    share: float = 1.0
    used: float = 0.0

    @property
    def most_gpus(self) -> float:
        return math.inf if self.quota is None else self.quota + self.borrow

    def borrowed(self, gpus: int) -> int:
        """How many of these lie above its quota."""
        return 0 if self.quota is None else max(0, gpus - self.quota)


def fair_weights(teams: Collection[Team]) -> dict[str, float]:
    """Fair share weights a team's jobs: 1 if it has used its share, and 2 if it has used nothing.

    The weight halves for each share that it has used beyond its own, down to a quarter.
    """
    shares, used = sum(team.share for team in teams), sum(team.used for team in teams)
    if not used:
        return dict.fromkeys((team.name for team in teams), 1.0)
    return {t.name: max(math.pow(2, 1 - t.used / used * shares / t.share), LEAST_WEIGHT) for t in teams}
