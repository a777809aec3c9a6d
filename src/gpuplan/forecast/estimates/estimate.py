"""An estimate: a time, a cost and the memory needed for each size and GPU type, and what they rest on."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from gpuplan.forecast.estimates.ranges import FITTED_TO, Measured, widened
from gpuplan.forecast.estimates.request import EstimateRequest, GpuOffer, Work
from gpuplan.forecast.priors.description import USUAL_SEQ_LEN
from gpuplan.forecast.priors.gpus import REFERENCE
from gpuplan.forecast.priors.inference import cache_bits, served_bits
from gpuplan.forecast.priors.memory import (
    EVERY_SIZE,
    USUAL_OPTIMIZER_BITS,
    USUAL_RANK,
    fewest_gpus,
    needed_memory_gb,
)
from gpuplan.forecast.priors.run_time import (
    ARITHMETIC_SPREAD,
    USUAL_BATCH,
    USUAL_BITS,
    bytes_per_weight,
    variant_of,
)
from gpuplan.model.problem import doublings
from gpuplan.model.units import HOUR
from gpuplan.model.wording import counted

FORMAT_VERSION = 1

LEVELS = (0.1, 0.5, 0.9)
# Published timings exist for these, and the benchmarks count those within the factor.
MEASURED_METHODS = ("full", "lora", "qlora", "gptq", "awq")
MEASURED_FACTOR = 2.0
# Engines differ, and a factor of two misses over a fifth of the timings from a source left out of the fit.
INFERENCE_FACTOR = 2.5
# For the rest, the 90th percentile of the planner's own log-logistic prior.
UNMEASURED_FACTOR = 9 ** (ARITHMETIC_SPREAD * math.sqrt(3) / math.pi)
# A file leaves out a model's encoders of images and sound, which are a smaller part of it than this.
_SIZES_DISAGREE = 1.3


class Range(NamedTuple):
    """A quantity's 10%, 50% and 90% quantiles."""

    p10: float
    p50: float
    p90: float

    def times(self, factor: float) -> "Range":
        return Range(*(factor * value for value in self))

    def wider(self, doubts: dict[str, float]) -> "Range":
        below, above = widened(self.p50 / self.p10, doubts), widened(self.p90 / self.p50, doubts)
        return Range(self.p50 / below, self.p50, self.p50 * above)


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
        """The estimate as `gpuplan estimate --json` and the API give it.

        - `version` is 1.
        - `kind`, `method`, `given` and `assumed` describe the job, with each key as given or as assumed.
        - `shape` is what `--model-config` gave, or null.
        - `options` has an entry for each pool and size, with `pool`, `gpu_type`, `gpu_memory_gb`,
          `gpu_share`, `price`, `gpus`, `needed_memory_gb`, `fits`, `seconds` and `cost`. The last two have
          `p10`, `p50` and `p90`, or are null.
        - `currency` is null without a configuration.
        - `history` has `origin` (`real` or `synthetic`), `peers`, `team` and `model`. It is null if the
          estimate is from arithmetic alone.
        - `basis` and `warnings` are sentences for people.
        """
        return {
            "version": FORMAT_VERSION,
            "kind": self.work.kind,
            "method": self.work.method,
            "given": {name: x for name, x in asdict(self.work.description).items() if x is not None},
            "shape": self.work.shape.model_dump() if self.work.shape else None,
            "assumed": assumptions(self.work),
            "currency": self.currency,
            "options": [option.to_dict() for option in self.options],
            "history": asdict(self.experience) if self.experience else None,
            "basis": list(self.basis),
            "warnings": list(self.warnings),
        }


@dataclass(frozen=True, slots=True)
class PriorCorrection:
    """How far from its arithmetic a job may run, as factors.

    One median serves every size and type, so that noise cannot reorder them. The range widens beyond the
    runs that were `measured`.
    """

    factors: Range
    measured: Measured
    experience: Experience | None = None


def estimate(
    request: EstimateRequest,
    offers: Sequence[GpuOffer],
    correction: PriorCorrection,
    currency: str | None = None,
    warnings: Sequence[str] = (),
) -> Estimate:
    work = request.work
    options = [
        _option(work, offer, gpus, correction)
        for offer in offers
        for gpus in sorted(set(request.sizes)) or _likely_sizes(work, offer)
    ]
    basis = [
        *_evidence(work, correction, request.team),
        *_widening(work, options, correction),
        *_unknown_hardware(offers),
        _model(work),
        *_validation(work),
    ]
    warnings = [*warnings, *_disagreement(work), *_obstacles(options)]
    return Estimate(work, options, currency, correction.experience, basis, warnings)


def _likely_sizes(work: Work, offer: GpuOffer) -> list[int]:
    """The sizes to show: doublings up to eight, or up to four times the first that fits, within the pool.

    Quantization stops at the first that fits, since more GPUs gain it nothing.
    """
    least = int(work.description.replica_gpus or 1)
    sizes = doublings(least, EVERY_SIZE[-1])
    fewest = fewest_gpus(work.kind, work.description, offer.memory_gb, sizes, work.shape) or least
    most = fewest if work.kind == "quantization" else max(8, 4 * fewest)
    most = most if offer.share == 1 else 1  # Slices of a GPU cannot be joined.
    return doublings(least, max(least, min(most, offer.gpus or EVERY_SIZE[-1])))


def _option(work: Work, offer: GpuOffer, gpus: int, correction: PriorCorrection) -> SizeEstimate:
    needed = needed_memory_gb(work.kind, work.description, gpus, work.shape) or 0.0
    factors = correction.factors.wider(_doubts(work, offer, gpus, correction))
    seconds = factors.times(work.seconds(offer.gpu, gpus) / offer.share)
    return SizeEstimate(offer, gpus, needed, seconds if needed <= offer.memory_gb else None)


def _doubts(work: Work, offer: GpuOffer, gpus: int, correction: PriorCorrection) -> dict[str, float]:
    return correction.measured.doubts(offer.known or REFERENCE, work.description.params_b or 1.0, gpus)


def _disagreement(work: Work) -> list[str]:
    stated_b, read_b = work.description.params_b or 0.0, work.shape.params / 1e9 if work.shape else None
    if not read_b or 1 / _SIZES_DISAGREE <= stated_b / read_b <= _SIZES_DISAGREE:
        return []
    return [
        f"The model's configuration comes to {read_b:.3g}B parameters, but the {stated_b:g}B that you gave "
        "are used. Check that both are of one model."
    ]


def _obstacles(options: Sequence[SizeEstimate]) -> list[str]:
    too_small = dict.fromkeys(o.offer for o in options if o.offer.gpus and o.gpus > o.offer.gpus)
    lines = [f"Pool '{offer.pool}' has only {offer.gpus} GPUs." for offer in too_small]
    if not any(option.seconds for option in options):
        lines.append("No size shown fits in memory. Try more or larger GPUs, a smaller batch or fewer bits.")
    return lines


def without_history(work: Work) -> PriorCorrection:
    """The range around the arithmetic alone, which is narrower where published timings have tested it."""
    if work.kind == "batch_inference" and work.description.seq_len:  # Without it, the batch is a guess.
        factor = INFERENCE_FACTOR
    else:
        factor = MEASURED_FACTOR if work.method in MEASURED_METHODS else UNMEASURED_FACTOR
    return PriorCorrection(Range(1 / factor, 1.0, factor), FITTED_TO[work.kind])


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
        usual["cache_bits"] = cache_bits(job)
    else:
        usual = {
            "base_bits": 8 * bytes_per_weight(job),
            **({"lora_rank": USUAL_RANK} if variant_of(job).adapter else {}),
            "seq_len": USUAL_SEQ_LEN,
            "batch_per_gpu": USUAL_BATCH,
            "precision": "fp16",
            "fused_kernels": False,
            "gradient_checkpointing": True,
            "sharding": "fsdp",
            "optimizer_bits": USUAL_OPTIMIZER_BITS,
        }
    return {name: value for name, value in usual.items() if getattr(job, name) is None}


def _evidence(work: Work, correction: PriorCorrection, team: str | None) -> list[str]:
    kind, seen = work.kind.replace("_", " "), correction.experience
    if not seen:
        return [
            f"Arithmetic only: no history has a completed {kind} job that describes itself. "
            f"The range starts from a factor of {correction.factors.p90:.2g} each way."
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


def _widening(work: Work, options: Sequence[SizeEstimate], correction: PriorCorrection) -> list[str]:
    doubts = [_doubts(work, o.offer, o.gpus, correction) for o in options if o.seconds]
    least = correction.factors.p90 / correction.factors.p50
    widest = max((widened(least, each) for each in doubts), default=least)
    if f"{widest:.1f}" == f"{least:.1f}":
        return []
    causes = dict.fromkeys(f"the {cause}" for each in doubts for cause in each)
    runs = "most of those jobs" if correction.experience else "the runs that the arithmetic was fitted to"
    return [
        f"It widens to a factor of {widest:.1f} with the distance from {runs}, in {' and '.join(causes)}."
    ]


def _unknown_hardware(offers: Sequence[GpuOffer]) -> list[str]:
    lines = [
        f"Pool '{offer.pool}' has no known gpu_type, so it is taken as A100s of {offer.memory_gb:g} GB."
        if offer.pool
        else "No GPU type was given, so an 80 GB A100 is assumed."
        for offer in offers
        if not offer.known
    ]
    if any(offer.pool and not offer.known for offer in offers):
        lines.append("Give each pool a gpu_type, and describe any that is not known under gpu_types.")
    return lines


def _model(work: Work) -> str:
    if not (shape := work.shape):
        return "The model's shape is guessed from its size. Its config.json would tell it (--model-config)."
    active = f" ({shape.active_params / 1e9:.3g}B active)" if shape.active_params < shape.params else ""
    stored = f", stored in {shape.bits:g} bits" if shape.bits else ""
    return (
        f"The model's configuration gives {shape.params / 1e9:,.4g}B parameters{active}{stored}, in "
        f"{shape.layers:,.0f} layers of width {shape.width:,.0f}."
    )


def _validation(work: Work) -> list[str]:
    if work.kind == "batch_inference":
        return [
            "The arithmetic was fitted to published timings, mostly of TensorRT-LLM under full load. "
            "vLLM and SGLang with their default settings tend to run slower.",
            "The batch is as many sequences of seq_len tokens, read and written, as fit beside the weights. "
            "Memory is the least that it runs in, with one sequence.",
            *([] if work.description.seq_len else ["Set seq_len to narrow the range."]),
        ]
    if work.method not in MEASURED_METHODS:
        time = f"The arithmetic for {work.method} was never validated on real runs."
    elif work.kind == "training":
        time = (
            "The arithmetic was fitted to short 16-bit runs on one to eight A100s. On newer GPUs and on "
            "several nodes, it was checked only against tuned benchmarks."
        )
    else:
        time = (
            "The arithmetic rests on a few published timings. Calibration and GPU type were never validated."
        )
    if work.kind == "quantization":
        return [time, "Memory is the least that it runs in, and was never validated."]
    return [time, *_optimizer(work), "Memory is approximate, and tends to run low for long sequences."]


def _optimizer(work: Work) -> list[str]:
    if work.description.optimizer_bits or work.description.precision in ("fp32", "tf32"):
        return []
    return [
        "Training is taken to be in mixed precision, with 32-bit optimizer state and master weights. "
        "Set optimizer_bits to 16 for pure bf16, or to 8 for 8-bit Adam."
    ]
