"""What a service held over time, and how much of its demand that met."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.domain.units import Floats, Instant
from gpuplan.domain.workloads import DemandSample, GpusByNode


@dataclass(frozen=True, slots=True)
class Holding:
    """A service's GPUs from `since` until its next holding."""

    since: Instant
    nodes: GpusByNode


@dataclass(frozen=True, slots=True, eq=False)
class Coverage:
    """GPUs wanted, held, and warm enough to serve, each constant from one of `edges` to the next."""

    edges: Floats
    wanted: Floats
    held: Floats
    serving: Floats

    @property
    def unmet(self) -> Floats:
        return np.maximum(self.wanted - self.serving, 0)

    def gpu_seconds(self, gpus: Floats) -> float:
        return float(gpus @ np.diff(self.edges))


def coverage(
    holdings: Sequence[Holding],
    samples: Sequence[DemandSample],
    warmup_seconds: float,
    start: Instant,
    end: Instant,
) -> Coverage:
    """Both sequences are in time order. The first holding is warm already; later GPUs must warm up."""
    changes = [holding.since for holding in holdings]
    sampled = np.array([sample.time for sample in samples])
    inner = np.concatenate([changes, np.add(changes, warmup_seconds), sampled])
    edges = np.unique(np.concatenate([[start, end], inner[(start < inner) & (inner < end)]]))
    gpus = np.array([0.0, *(sample.gpus for sample in samples)])
    middles = (edges[:-1] + edges[1:]) / 2

    def held_throughout(since: Instant, until: Instant) -> int:
        window = holdings[max(bisect_right(changes, since) - 1, 0) : max(bisect_right(changes, until), 1)]
        return sum(min(holding.nodes.get(node, 0) for holding in window) for node in window[-1].nodes)

    return Coverage(
        edges,
        wanted=gpus[np.searchsorted(sampled, middles, side="right")],
        held=np.array([held_throughout(time, time) for time in middles], dtype=float),
        serving=np.array([held_throughout(time - warmup_seconds, time) for time in middles], dtype=float),
    )
