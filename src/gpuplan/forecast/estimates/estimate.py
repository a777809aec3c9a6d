"""An estimate: a time, a cost and the memory needed for each size and GPU type, and what they rest on."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from gpuplan.forecast.estimates.request import EstimateRequest, GpuOffer, Work
from gpuplan.forecast.priors.memory import EVERY_SIZE, USUAL_RANK, fewest_gpus, needed_memory_gb
from gpuplan.forecast.priors.run_time import (
    ARITHMETIC_SPREAD,
    USUAL_BATCH,
    USUAL_BITS,
    USUAL_SEQ_LEN,
    served_bits,
    variant_of,
    weight_bytes,
)
from gpuplan.model.problem import doublings
from gpuplan.model.units import HOUR
from gpuplan.model.wording import counted

FORMAT_VERSION = 1

LEVELS = (0.1, 0.5, 0.9)
# Published timings exist for these, and `benchmarks/run_time_priors.py` counts those within the factor.
MEASURED_METHODS = ("full", "lora", "qlora", "gptq", "awq")
MEASURED_FACTOR = 2.0
# For the rest, the 90th percentile of the planner's own log-logistic prior.
UNMEASURED_FACTOR = 9 ** (ARITHMETIC_SPREAD * math.sqrt(3) / math.pi)


class Range(NamedTuple):
    """A quantity's 10%, 50% and 90% quantiles."""

    p10: float
    p50: float
    p90: float

    def times(self, factor: float) -> "Range":
        return Range(*(factor * value for value in self))


@dataclass(frozen=True, slots=True)
class SizeEstimate:
    """The estimate for one number of GPUs of one type. It has no time or cost unless it fits in memory."""

    offer: GpuOffer
    gpus: int
    memory_gb: float
    seconds: Range | None

    @property
    def cost(self) -> Range | None:
        price = self.offer.price
        return self.seconds.times(self.gpus * price / HOUR) if self.seconds and price is not None else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "pool": self.offer.pool,
            "gpu_type": self.offer.gpu_type,
            "gpu_memory_gb": self.offer.memory_gb,
            "gpu_share": self.offer.share,
            "price": self.offer.price,
            "gpus": self.gpus,
            "needed_memory_gb": self.memory_gb,
            "fits": self.seconds is not None,
            "seconds": self.seconds._asdict() if self.seconds else None,
            "cost": self.cost._asdict() if self.cost else None,
        }


@dataclass(frozen=True, slots=True)
class Experience:
    """The history behind a correction. `team` is None if the peers are every team's."""

    origin: Literal["real", "synthetic"]
    peers: int
    team: str | None
    model: str | None


@dataclass(frozen=True, slots=True)
class Estimate:
    """The whole answer to an `EstimateRequest`."""

    work: Work
    options: Sequence[SizeEstimate]
    currency: str | None
    experience: Experience | None
    basis: Sequence[str]
    warnings: Sequence[str] = ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "kind": self.work.kind,
            "method": self.work.method,
            "given": {name: x for name, x in asdict(self.work.description).items() if x is not None},
            "assumed": assumptions(self.work),
            "currency": self.currency,
            "options": [option.to_dict() for option in self.options],
            "history": asdict(self.experience) if self.experience else None,
            "basis": list(self.basis),
            "warnings": list(self.warnings),
        }


@dataclass(frozen=True, slots=True)
class Correction:
    """How far from its arithmetic a job may run, as factors.

    One serves every size and type, so that noise cannot reorder them.
    """

    factors: Range
    experience: Experience | None = None


def estimate(
    request: EstimateRequest,
    offers: Sequence[GpuOffer],
    correction: Correction,
    currency: str | None = None,
    warnings: Sequence[str] = (),
) -> Estimate:
    work = request.work
    options = [
        _option(work, offer, gpus, correction)
        for offer in offers
        for gpus in sorted(set(request.sizes)) or _likely_sizes(work, offer)
    ]
    basis = [*_evidence(work, correction, request.team), *_unknown_hardware(offers), *_validation(work)]
    return Estimate(work, options, currency, correction.experience, basis, [*warnings, *_obstacles(options)])


def _likely_sizes(work: Work, offer: GpuOffer) -> list[int]:
    """Up to eight, or four times the first that fits. Quantization gains nothing past that first."""
    fewest = fewest_gpus(work.kind, work.description, offer.memory_gb) or 1
    most = fewest if work.kind == "quantization" else max(8, 4 * fewest)
    most = most if offer.share == 1 else 1  # Slices of a GPU cannot be joined.
    return doublings(1, min(most, offer.gpus or EVERY_SIZE[-1]))


def _option(work: Work, offer: GpuOffer, gpus: int, correction: Correction) -> SizeEstimate:
    needed = needed_memory_gb(work.kind, work.description, gpus) or 0.0
    seconds = correction.factors.times(work.seconds(offer.gpu_type, gpus) / offer.share)
    return SizeEstimate(offer, gpus, needed, seconds if needed <= offer.memory_gb else None)


def _obstacles(options: Sequence[SizeEstimate]) -> list[str]:
    too_small = dict.fromkeys(o.offer for o in options if o.offer.gpus and o.gpus > o.offer.gpus)
    lines = [f"Pool '{offer.pool}' has only {offer.gpus} GPUs." for offer in too_small]
    if not any(option.seconds for option in options):
        lines.append("No size shown fits in memory. Try more or larger GPUs, a smaller batch or fewer bits.")
    return lines


def without_history(work: Work) -> Correction:
    factor = MEASURED_FACTOR if work.method in MEASURED_METHODS else UNMEASURED_FACTOR
    return Correction(Range(1 / factor, 1.0, factor))


def assumptions(work: Work) -> dict[str, str | float | bool]:
    """What the arithmetic takes for each detail that was not given."""
    job = work.description
    usual: dict[str, str | float | bool]
    if work.kind == "quantization":
        usual = {"bits": USUAL_BITS}
        if work.method != "bitsandbytes":
            usual["calibration"] = "standard"
    elif work.kind == "batch_inference":
        usual = {"tokens_in": 0, "tokens_out": 0, "bits": served_bits(job), "seq_len": USUAL_SEQ_LEN}
    else:
        usual = {
            "base_bits": 8 * weight_bytes(job),
            **({"lora_rank": USUAL_RANK} if variant_of(job).adapter else {}),
            "seq_len": USUAL_SEQ_LEN,
            "batch_per_gpu": USUAL_BATCH,
            "precision": "fp16",
            "fused_kernels": False,
            "gradient_checkpointing": True,
            "sharding": "fsdp",
        }
    return {name: value for name, value in usual.items() if getattr(job, name) is None}


def _evidence(work: Work, correction: Correction, team: str | None) -> list[str]:
    kind, seen = work.kind.replace("_", " "), correction.experience
    if not seen:
        return [
            f"Arithmetic only: no history has a completed {kind} job that describes itself. "
            f"The range is a factor of {correction.factors.p90:.2g} each way."
        ]
    whose = f"team '{seen.team}'" if seen.team else "all teams"
    jobs = counted(seen.peers, f"completed {kind} job")
    model = f"and by the champion model {seen.model}" if seen.model else "with no trained model"
    lines = [f"Arithmetic, corrected by {jobs} of {whose}, {model}."]
    if team and not seen.team:
        lines.append(f"Team '{team}' has completed no {kind} job that describes itself.")
    if seen.origin == "synthetic":
        caveat = "That history is synthetic, so the correction says nothing of a real cluster."
    else:
        caveat = "That history is real. Learning from described jobs was checked only on synthetic history."
    return [*lines, caveat]


def _unknown_hardware(offers: Sequence[GpuOffer]) -> list[str]:
    return [
        f"Pool '{offer.pool}' has no known gpu_type, so it is taken as A100s of {offer.memory_gb:g} GB."
        if offer.pool
        else "No GPU type was given, so an 80 GB A100 is assumed."
        for offer in offers
        if not offer.gpu_type
    ]


def _validation(work: Work) -> list[str]:
    if work.method not in MEASURED_METHODS:
        time = f"The arithmetic for {work.method} was never validated on real runs."
    elif work.kind == "training":
        time = (
            "The arithmetic was validated on short 16-bit runs on one to eight A100s, "
            "never on other GPUs, several nodes or long runs."
        )
    else:
        time = (
            "The arithmetic rests on a few published timings. Calibration and GPU type were never validated."
        )
    if work.kind == "training":
        return [time, "Memory is approximate, and tends to run low for long sequences."]
    return [time, "Memory is the least that it runs in, and was never validated."]
