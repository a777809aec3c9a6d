"""What one of a node's GPUs really is: a whole card, a MIG slice, or a time slice or shard of either.

A machine that offers several units is a node for each, such as `n1` and `n1@1g.10gb`.
"""

import re
from functools import lru_cache
from typing import NamedTuple

# Slurm's names for the parts of a GPU that it may also give out whole.
SLURM_SHARING = ("shard", "mps")

_PROFILE = re.compile(r"(?:mig[._-])?(?<!\d)(?:([1-7])c[._])?([1-7])g[._-]?([1-9]\d{0,2})gb([+._-]me\b)?")
_SHARING = re.compile(r"(?:^|[._-])(shared)([1-9]\d{0,5})?$|^(shard|mps)$")
# An A30's cores come in four parts, and those of the other cards in seven.
_OF_AN_A30 = {(1, 6), (2, 12), (4, 24)}


class GpuUnit(NamedTuple):
    """A MIG `profile`, or a whole card if there is none. With `sharing`, it is one of `ways` parts of that.

    `sharing` is `shared` for Kubernetes' time-slicing and MPS, or one of Slurm's. 0 `ways` means unknown.
    """

    profile: str = ""
    sharing: str = ""
    ways: int = 0

    @property
    def label(self) -> str:
        """Such as `1g.10gb` or `shared4`. It is empty for a whole card, and `unit_in` reads it back."""
        return "-".join(filter(None, [self.profile, self.sharing and f"{self.sharing}{self.ways or ''}"]))

    @property
    def share(self) -> float | None:
        """Its part of a card's cores, if that is known."""
        if self.sharing and not self.ways:
            return None
        if not (found := _PROFILE.search(self.profile)):
            return 1 / (self.ways or 1)
        parts = 4 if (int(found[2]), int(found[3])) in _OF_AN_A30 else 7
        return int(found[1] or found[2]) / parts / (self.ways or 1)

    @property
    def memory_gb(self) -> float | None:
        return float(found[3]) if (found := _PROFILE.search(self.profile)) else None

    def is_like(self, other: "GpuUnit") -> bool:
        """Whether a job would ask for both in the same way."""
        return (self.profile, self.sharing) == (other.profile, other.sharing)


WHOLE = GpuUnit()


@lru_cache(maxsize=4096)
def unit_in(name: str | None) -> GpuUnit:
    """The unit that a GPU type or a resource names, as `a100_3g.20gb` and `nvidia.com/gpu.shared` do."""
    text, profile = (name or "").lower(), ""
    if found := _PROFILE.search(text):
        profile = f"{f'{found[1]}c.' if found[1] else ''}{found[2]}g.{found[3]}gb{'+me' if found[4] else ''}"
    if found := _SHARING.search(text):
        return GpuUnit(profile, found[1] or found[3], int(found[2] or 0))
    return GpuUnit(profile)


def card_in(gpu_type: str | None) -> str:
    """A GPU type in lower case and without its unit: `A100-MIG-1g.5gb` is cut from an `a100`."""
    return _PROFILE.sub("", _SHARING.sub("", (gpu_type or "").lower())).strip(" ._-")


def name_with(name: str, unit: GpuUnit) -> str:
    """The name of a machine's node, or of a pool, for that unit."""
    return f"{name}@{unit.label}" if unit.label else name


def machine_of(node: str) -> str:
    """The name by which its cluster manager knows a node."""
    return node.partition("@")[0]


def unit_of(node: str) -> GpuUnit:
    """The unit that `name_with` has put in a name."""
    return unit_in(node.partition("@")[2])
