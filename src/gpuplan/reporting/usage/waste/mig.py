"""The slices into which NVIDIA's Multi-Instance GPU (MIG) can cut a GPU."""

import re
from typing import NamedTuple

from gpuplan.config.hardware import PoolSettings


class Slice(NamedTuple):
    """A GPU holds `per_gpu` of them, and each has the share `compute` of its cores."""

    name: str
    memory_gb: float
    compute: float
    per_gpu: int


def _sevenths(eighth: int, quarter: int, half: int) -> tuple[Slice, ...]:
    sizes = (1, eighth, 7), (1, quarter, 4), (2, quarter, 3), (3, half, 2)
    return tuple(Slice(f"{cores}g.{gb}gb", gb, cores / 7, count) for cores, gb, count in sizes)


# By model and memory, the smallest first. A profile of which a GPU holds only one frees nothing by itself.
PROFILES = {
    ("a30", 24): (Slice("1g.6gb", 6, 1 / 4, 4), Slice("2g.12gb", 12, 2 / 4, 2)),
    ("a100", 80): _sevenths(10, 20, 40),
    ("a100", 40): _sevenths(5, 10, 20),
    ("h100", 80): _sevenths(10, 20, 40),
    ("h200", 141): _sevenths(18, 35, 71),
    ("b200", 180): _sevenths(23, 45, 90),
}


def slices(pool: PoolSettings) -> tuple[Slice, ...]:
    """None for a GPU that is not listed. With no memory given, a model is its first listed."""
    name = (pool.gpu_type or "").lower()
    words, named = re.findall(r"[a-z0-9]+", name), re.search(r"\b(\d+) ?gb?\b", name.replace("_", " "))
    memory = pool.gpu_memory_gb or (int(named[1]) if named else None)
    for (model, gb), profiles in PROFILES.items():
        if model in words and (memory is None or abs(memory - gb) <= 0.03 * gb):
            return profiles
    return ()
