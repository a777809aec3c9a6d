"""The GPUs that an estimate is made for: an installation's pools, or types that are only named."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.forecasting.priors import gpu_memory_gb
from gpuplan.forecasting.priors.hardware import GPUS, REFERENCE, gpu_name

HIGHEST_PRICE = 1e6


@dataclass(frozen=True, slots=True)
class Offer:
    gpu_type: str | None  # a key of `GPUS`; None is reckoned as an A100
    stated_memory_gb: float | None = None
    price: float | None = None
    pool: str | None = None
    gpus: int | None = None

    @property
    def memory_gb(self) -> float:
        return gpu_memory_gb(self.gpu_type, self.stated_memory_gb) or REFERENCE.memory_gb


def pool_offers(settings: Settings) -> list[Offer]:
    gpus: Counter[str] = Counter()
    for group in settings.nodes:
        gpus[group.pool] += group.count * group.gpus
    return [
        Offer(gpu_name(pool.gpu_type or ""), pool.gpu_memory_gb, pool.price, pool.name, gpus[pool.name])
        for pool in settings.cluster_pools()
    ]


def choose_offers(pools: Sequence[Offer], gpu_types: Sequence[str], price: float | None) -> list[Offer]:
    """Every pool, or else the types named, each as the pools that have it if there are any."""
    if price is not None and not 0 <= price <= HIGHEST_PRICE:
        raise InputError(f"price: {price:g} is not from 0 to {HIGHEST_PRICE:,.0f}. Give that of a GPU-hour.")
    named: list[Offer] = []
    for name in dict.fromkeys(map(_known_type, gpu_types)):
        named += [pool for pool in pools if pool.gpu_type == name] or [Offer(name)]
    offers = named or list(pools) or [Offer(None)]
    return offers if price is None else [replace(offer, price=price) for offer in offers]


def _known_type(text: str) -> str:
    if name := gpu_name(text):
        return name
    raise InputError(f"'{text}' is not a known GPU type. Choose from {', '.join(GPUS).upper()}.")
