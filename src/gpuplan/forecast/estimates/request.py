"""The job that an estimate is asked for, and the GPUs that it is estimated on."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpuplan.config.node_pools import NodePools
from gpuplan.config.settings import Settings
from gpuplan.forecast.priors.description import CHOICES, RANGES, SWITCHES, Description, as_word
from gpuplan.forecast.priors.gpus import FAMILIES, REFERENCE, Gpu, GpuTypes, family_of, find_gpu
from gpuplan.forecast.priors.memory import EVERY_SIZE
from gpuplan.forecast.priors.run_time import START_UP_SECONDS, VARIANTS, working_seconds
from gpuplan.forecast.priors.shape import Shape
from gpuplan.model.errors import InputError
from gpuplan.model.gpu_units import unit_in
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
        "optimizer_bits",
    ),
    "quantization": ("calibration", "bits"),
    "batch_inference": (
        "active_params_b",
        "bits",
        "seq_len",
        "precision",
        "cache_bits",
        "concurrency",
        "replica_gpus",
    ),
}
_MULTIPLES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}

HIGHEST_PRICE = 1e6


@dataclass(frozen=True, slots=True)
class Work:
    """The job that is asked about. A senseless value is an error, since whoever asks can put it right."""

    method: str
    description: Description
    shape: Shape | None = None

    @classmethod
    def read(
        cls, method: str, params: str | None, given: Mapping[str, str], shape: Shape | None = None
    ) -> "Work":
        """`given` holds the tokens and any details, under the names that they have in history.

        The model's `shape` supplies what neither they nor `params` say.
        """
        word = as_word(method)
        if word not in METHODS:
            raise InputError(f"'{method}' is not a method. Choose from {', '.join(METHODS)}.")
        kind = METHODS[word]
        if params is not None:
            params_b = _billions("params", params)
        elif shape:
            params_b = shape.params / 1e9
        else:
            raise InputError("The model's size is missing. Give --params, such as 8B, or --model-config.")
        said: dict[str, object] = {"variant": word, "algorithm": word, "params_b": params_b}
        if shape:
            said |= _implied_by(shape, word, params_b, given)
        for name, text in given.items():
            if name not in (valid := TOKENS[kind] + DETAILS[kind]):
                raise InputError(f"'{name}' does not apply to {word}. It takes {', '.join(valid)}.")
            said[name] = _value(name, text)
        if TOKENS[kind] and not any(said.get(name) for name in TOKENS[kind]):
            flags = " or ".join(f"--{name.replace('_', '-')}" for name in TOKENS[kind])
            raise InputError(f"{word} needs a count of tokens. Give {flags}, such as 200M.")
        description = Description.read(said)
        if (description.active_params_b or 0) > (description.params_b or 0):
            raise InputError(f"active_params_b: is more than the model's {params_b:g}B. Give at most that.")
        return cls(word, description, shape)

    @property
    def kind(self) -> JobKind:
        return METHODS[self.method]

    def seconds(self, gpu: Gpu, gpus: int) -> float:
        """By arithmetic alone."""
        working = working_seconds(self.description, gpus, gpu, self.shape)[self.kind]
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
            if gpus % (replica := self.work.description.replica_gpus or 1):
                raise InputError(f"gpus: {gpus} is not a multiple of replica_gpus, which is {replica:g}.")


def _implied_by(shape: Shape, method: str, params_b: float, given: Mapping[str, str]) -> dict[str, object]:
    implied: dict[str, object] = {}
    if shape.active_params < shape.params:
        implied["active_params_b"] = min(shape.active_params / 1e9, params_b)
    if shape.bits and method == "batch_inference" and "bits" not in given:
        implied |= {"bits": shape.bits, **({"precision": "bf16"} if shape.weights_only else {})}
    if shape.bits and method in VARIANTS and VARIANTS[method].adapter:  # Weights that are trained take 16.
        implied["base_bits"] = min(shape.bits, 4) if method == "qlora" else shape.bits
    return implied


def _value(name: str, text: str) -> object:
    if name == "active_params_b":
        return _billions(name, text) if text.strip()[-1:].isalpha() else _number(name, text)
    if name == "replica_gpus" and not _number(name, text).is_integer():
        raise InputError(f"{name}: '{text}' is not a whole number.")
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
    """The number in text like 8B, 2e8 or 1,500, or else NaN. "1,5B" is not taken for 15B."""
    plain = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.strip().lower())
    suffix = plain[-1:] if plain[-1:] in _MULTIPLES else ""
    try:
        return float(plain.removesuffix(suffix)) * _MULTIPLES[suffix]
    except ValueError:
        return math.nan


@dataclass(frozen=True, slots=True)
class GpuOffer:
    """GPUs to estimate on: one of an installation's pools, or a type that is only named."""

    known: Gpu | None  # None is reckoned as an A100
    stated_memory_gb: float | None = None
    price: float | None = None
    pool: str | None = None
    gpus: int | None = None
    share: float = 1.0  # Of a GPU, for each of `gpus`. `price` is for that much.

    @property
    def gpu_type(self) -> str | None:
        return self.known.name if self.known else None

    @property
    def memory_gb(self) -> float:
        return self.stated_memory_gb or (self.known or REFERENCE).memory_gb

    @property
    def gpu(self) -> Gpu:
        return (self.known or REFERENCE)._replace(memory_gb=self.memory_gb)


def pool_offers(settings: Settings) -> list[GpuOffer]:
    gpus: Counter[str] = Counter()
    for group in settings.nodes:
        gpus[group.pool] += group.count * group.gpus
    offers, node_pools = [], NodePools(settings, None)
    for pool in settings.cluster_pools():
        share, memory_gb = node_pools.share(pool.name), node_pools.unit(pool.name).memory_gb
        hardware = find_gpu(pool.gpu_type, settings.gpu_types), pool.gpu_memory_gb or memory_gb
        offers.append(
            GpuOffer(*hardware, pool.price and pool.price * share, pool.name, gpus[pool.name], share)
        )
    return offers


def choose_offers(
    pools: Sequence[GpuOffer], gpu_types: Sequence[str], price: float | None, described: GpuTypes = ()
) -> list[GpuOffer]:
    """Every pool, or else the types named, each as the pools that have it if there are any."""
    if price is not None and not 0 <= price <= HIGHEST_PRICE:
        raise InputError(f"price: {price:g} is not from 0 to {HIGHEST_PRICE:,.0f}. Give that of a GPU-hour.")
    named = list(dict.fromkeys(offer for text in gpu_types for offer in _offers_of(text, pools, described)))
    offers = named or list(pools) or [GpuOffer(None)]
    return offers if price is None else [replace(offer, price=price * offer.share) for offer in offers]


def _offers_of(text: str, pools: Sequence[GpuOffer], described: GpuTypes) -> list[GpuOffer]:
    """A bare `H100` also stands for a pool of H100 PCIe cards, unless a pool has the very type."""
    if not (gpu := find_gpu(text, described)):
        names = ", ".join((*FAMILIES, *(own.name for own in described))).upper()
        raise InputError(
            f"'{text}' is not a known GPU type. Choose from {names}. Or describe it in the configuration, "
            "by its maker's figures, as in: "
            "gpu_types: [{name: MI325X, memory_gb: 256, teraflops: 1307, memory_gb_per_second: 6000}]"
        )
    builds = [pool for pool in pools if pool.known and family_of(pool.known) == text.strip().lower()]
    found = [pool for pool in pools if pool.known == gpu] or builds
    if (unit := unit_in(text)).profile:
        sliced = GpuOffer(gpu, unit.memory_gb, share=unit.share or 1.0)
        return [pool for pool in found if pool.memory_gb == sliced.memory_gb] or [sliced]
    return found or [GpuOffer(gpu)]
