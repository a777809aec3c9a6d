"""Random numbers that are looked up, not drawn: the same seed, name and key always give the same number."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from gpuplan.model.units import Floats, Ints


@dataclass(frozen=True, slots=True, eq=False)
class KeyedRng:
    """A random number generator that is addressed by key.

    Each method gives a value for each of `keys`. Different names give independent values.
    """

    seed: str
    keys: Ints

    def uniform(self, name: str) -> Floats:
        """SplitMix64, which can jump straight to any place in its stream."""
        stream = hashlib.blake2b(f"{self.seed}/{name}".encode(), digest_size=8).digest()
        bits = self.keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.frombuffer(stream, "<u8")
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray((((bits ^ (bits >> 31)) >> 12) + 0.5) / 2**52)

    def normal(self, name: str) -> Floats:
        return np.asarray(ndtri(self.uniform(name)))

    def lognormal(self, name: str, sigma: float) -> Floats:
        return np.exp(sigma * self.normal(name))

    def chance(self, name: str, probability: float | Floats) -> NDArray[np.bool_]:
        return self.uniform(name) < probability

    def position(self, name: str, weights: list[float]) -> Ints:
        return np.searchsorted(np.cumsum(weights)[:-1] / sum(weights), self.uniform(name))

    def choice(self, name: str, weights: Mapping[Any, float]) -> NDArray[Any]:
        options = np.array(list(weights), dtype=object if isinstance(next(iter(weights)), str) else None)
        return options[self.position(name, list(weights.values()))]
