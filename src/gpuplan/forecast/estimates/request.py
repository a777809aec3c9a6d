"""The job that an estimate is asked for, and the GPUs that it is estimated on."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.forecast.priors.description import (
    CHOICES,
    GPUS,
    RANGES,
    REFERENCE,
    SWITCHES,
    Description,
    as_word,
    gpu_name,
)
from gpuplan.forecast.priors.memory import EVERY_SIZE, gpu_memory_gb
from gpuplan.forecast.priors.run_time import START_UP_SECONDS, working_seconds
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import JobKind

METHODS: dict[str, JobKind] = {
    **dict.fromkeys(CHOICES["variant"], "training"),
    **dict.fromkeys(CHOICES["algorithm"], "quantization"),
    "batch_inference": "batch_inference",
}
TOKENS: dict[JobKind, tuple[str, ...]] = {
    "training": ("tokens",),
    "quantization": (),
    "batch_inference": ("tokens_in", "tokens_out"),
}
DETAILS: dict[JobKind, tuple[str, ...]] = {
    "training": (
        "active_params_b",
        "base_bits",
        "lora_rank",
        "seq_len",
        "padding_free",
        "batch_per_gpu",
        "precision",
        "fused_kernels",
        "gradient_checkpointing",
        "sharding",
    ),
    "quantization": ("calibration", "bits"),
    "batch_inference": ("active_params_b", "bits", "seq_len"),
}
_MULTIPLES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}

HIGHEST_PRICE = 1e6


@dataclass(frozen=True, slots=True)
class Work:
    """The job that is asked about. A senseless value is an error, since whoever asks can put it right."""

    method: str
    description: Description

    @classmethod
    def read(cls, method: str, params: str, given: Mapping[str, str]) -> "Work":
        """`given` holds the tokens and any details, under the names that they have in history."""
        word = as_word(method)
        if word not in METHODS:
            raise InputError(f"'{method}' is not a method. Choose from {', '.join(METHODS)}.")
        kind = METHODS[word]
        said: dict[str, object] = {
            "variant": word,
            "algorithm": word,
            "params_b": _billions("params", params),
        }
        for name, text in given.items():
            if name not in (valid := TOKENS[kind] + DETAILS[kind]):
                raise InputError(f"'{name}' does not apply to {word}. It takes {', '.join(valid)}.")
            said[name] = _value(name, text)
        if TOKENS[kind] and not any(said.get(name) for name in TOKENS[kind]):
            flags = " or ".join(f"--{name.replace('_', '-')}" for name in TOKENS[kind])
            raise InputError(f"{word} needs a count of tokens. Give {flags}, such as 200M.")
        description = Description.read(said)
        if (description.active_params_b or 0) > (description.params_b or 0):
            raise InputError(f"active_params_b: is more than the model's {params}. Give at most that.")
        return cls(word, description)

    @property
    def kind(self) -> JobKind:
        return METHODS[self.method]

    def seconds(self, gpu_type: str | None, gpus: int) -> float:
        """By arithmetic alone."""
        working = working_seconds(replace(self.description, gpu_type=gpu_type), gpus)[self.kind]
        return START_UP_SECONDS + (working or 0.0)


@dataclass(frozen=True, slots=True)
class EstimateRequest:
    """What a user asks to have estimated.

    Without `gpu_types` it is about every pool, and without `sizes` about the likely ones.
    """

    work: Work
    gpu_types: Sequence[str] = ()
    sizes: Sequence[int] = ()
    price: float | None = None
    team: str | None = None

    def __post_init__(self) -> None:
        for gpus in self.sizes:
            if not 1 <= gpus <= EVERY_SIZE[-1]:
                raise InputError(f"gpus: {gpus} is not from 1 to {EVERY_SIZE[-1]}.")


def _value(name: str, text: str) -> object:
    if name == "active_params_b":
        return _billions(name, text) if text.strip()[-1:].isalpha() else _number(name, text)
    if name in RANGES:
        return _number(name, text)
    if getattr(Description.read({name: text}), name) is None:
        valid = ("true", "false") if name in SWITCHES else CHOICES[name]
        raise InputError(f"{name}: '{text}' is not one of {', '.join(valid)}.")
    return text


def _billions(name: str, text: str) -> float:
    least, most = RANGES["params_b"]
    if not least <= (billions := _count(text) / 1e9) <= most:
        raise InputError(f"{name}: '{text}' is not a size from 1M to 10T. Write it like 8B or 350M.")
    return billions


def _number(name: str, text: str) -> float:
    least, most = RANGES[name]
    if not least <= (number := _count(text)) <= most:
        hint = " Write it like 200M or 2e8." if name.startswith("tokens") else ""
        raise InputError(f"{name}: '{text}' is not a number from {least:g} to {most:g}.{hint}")
    return number


def _count(text: str) -> float:
    """NaN unless it is like 8B, 2e8 or 1,500. "1,5B" is not taken for 15B."""
    plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.strip().lower())
    suffix = plain[-1:] if plain[-1:] in _MULTIPLES else ""
    try:
        return float(plain.removesuffix(suffix)) * _MULTIPLES[suffix]
    except ValueError:
        return math.nan


@dataclass(frozen=True, slots=True)
class GpuOffer:
    """GPUs to estimate on: one of an installation's pools, or a type that is only named."""

    gpu_type: str | None  # a key of `GPUS`; None is reckoned as an A100
    stated_memory_gb: float | None = None
    price: float | None = None
    pool: str | None = None
    gpus: int | None = None
    share: float = 1.0  # Of a GPU, for each of `gpus`. `price` is for that much.

    @property
    def memory_gb(self) -> float:
        return gpu_memory_gb(self.gpu_type, self.stated_memory_gb) or REFERENCE.memory_gb


def pool_offers(settings: Settings) -> list[GpuOffer]:
    gpus: Counter[str] = Counter()
    for group in settings.nodes:
        gpus[group.pool] += group.count * group.gpus
    offers, node_pools = [], NodePools(settings, None)
    for pool in settings.cluster_pools():
        share, memory_gb = node_pools.share(pool.name), node_pools.unit(pool.name).memory_gb
        hardware = gpu_name(pool.gpu_type or ""), pool.gpu_memory_gb or memory_gb
        offers.append(
            GpuOffer(*hardware, pool.price and pool.price * share, pool.name, gpus[pool.name], share)
        )
    return offers


def choose_offers(pools: Sequence[GpuOffer], gpu_types: Sequence[str], price: float | None) -> list[GpuOffer]:
    """Every pool, or else the types named, each as the pools that have it if there are any."""
    if price is not None and not 0 <= price <= HIGHEST_PRICE:
        raise InputError(f"price: {price:g} is not from 0 to {HIGHEST_PRICE:,.0f}. Give that of a GPU-hour.")
    named: list[GpuOffer] = []
    for name in dict.fromkeys(map(_known_type, gpu_types)):
        named += [pool for pool in pools if pool.gpu_type == name] or [GpuOffer(name)]
    offers = named or list(pools) or [GpuOffer(None)]
    return offers if price is None else [replace(offer, price=price) for offer in offers]


def _known_type(text: str) -> str:
    if name := gpu_name(text):
        return name
    raise InputError(f"'{text}' is not a known GPU type. Choose from {', '.join(GPUS).upper()}.")
