"""Makers' nominal figures for common GPUs. The priors use them only as ratios to an A100."""

import re
from functools import lru_cache
from typing import NamedTuple


class Gpu(NamedTuple):
    teraflops: float  # dense, 16-bit
    terabytes_per_second: float
    memory_gb: float


GPUS = {
    "t4": Gpu(65, 0.32, 16),
    "v100": Gpu(125, 0.9, 32),
    "a10": Gpu(125, 0.6, 24),
    "l4": Gpu(121, 0.3, 24),
    "a40": Gpu(150, 0.7, 48),
    "a6000": Gpu(155, 0.77, 48),
    "l40": Gpu(181, 0.86, 48),
    "l40s": Gpu(362, 0.86, 48),
    "a100-40gb": Gpu(312, 1.55, 40),
    "a100": Gpu(312, 2.0, 80),
    "h100": Gpu(989, 3.35, 80),
    "h200": Gpu(989, 4.8, 141),
    "b200": Gpu(2250, 8.0, 180),
    "mi300x": Gpu(1307, 5.3, 192),
}
REFERENCE = GPUS["a100"]
_OTHER_NAMES = {"a10g": "a10", "v100s": "v100", "gh200": "h200", "gb200": "b200"}

# Faster GPUs are harder to keep busy, so a job gains less than the nominal ratio.
_REALISED = 0.75


@lru_cache(maxsize=256)
def gpu_name(text: str) -> str | None:
    """The key in `GPUS` of a name such as "NVIDIA A100-SXM4-40GB"."""
    words = [_OTHER_NAMES.get(word, word) for word in re.findall(r"[a-z0-9]+", text.lower())]
    name = next((word for word in words if word in GPUS), None)
    return "a100-40gb" if name == "a100" and {"40gb", "40g", "40"} & set(words) else name


def gpu(name: str | None) -> Gpu:
    return GPUS[name] if name else REFERENCE


def compute_speed(name: str | None) -> float:
    return float((gpu(name).teraflops / REFERENCE.teraflops) ** _REALISED)
