"""Services over time: what they wanted, what they held, and what they must hold to keep up with demand."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuplan.model.jobs import GpusByNode
from gpuplan.model.units import Floats, Instant, Ints


@dataclass(frozen=True, slots=True)
class DemandSample:
    """GPUs that a service wanted from `time` until its next sample."""

    time: Instant
    service: str
    gpus: float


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

    def held_for(seconds: float) -> Floats:
        return np.array([held_throughout(time - seconds, time) for time in middles.tolist()], dtype=float)

    return Coverage(
        edges,
        wanted=gpus[np.searchsorted(sampled, middles, side="right")],
        held=(held := held_for(0)),
        serving=held_for(warmup_seconds) if warmup_seconds else held,
    )


def smooth(
    demand: Floats,
    *,
    min_gpus: int,
    max_gpus: int,
    swap_cap: int,
    replica_gpus: int = 1,
    swap_cost_steps: float = 0.0,
) -> Ints:
    """The least holding, in whole replicas, that covers `demand` and changes by at most `swap_cap` a step.

    A swap wastes a GPU for `swap_cost_steps`, so a valley no longer than two of them is not worth leaving.
    """
    wanted = np.clip(demand, min_gpus, max_gpus) / replica_gpus
    replicas = np.minimum(np.ceil(wanted - 1e-9).astype(np.int64), max_gpus // replica_gpus)
    ramp = np.arange(len(replicas)) * (swap_cap // replica_gpus)
    ramping_up = np.maximum.accumulate((replicas - ramp)[::-1])[::-1] + ramp
    ramping_down = np.maximum.accumulate(replicas + ramp) - ramp
    covered = np.maximum(ramping_up, ramping_down)
    return _fill_valleys(covered, longest=int(2 * swap_cost_steps)) * replica_gpus


def _fill_valleys(held: Ints, longest: int) -> Ints:
    if not longest:
        return held
    windows = np.lib.stride_tricks.sliding_window_view
    widened = windows(np.pad(held, longest), longest + 1).max(axis=1)
    return np.asarray(windows(widened, longest + 1).min(axis=1))
