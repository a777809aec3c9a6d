"""What to expect of a job's run time before any history, from arithmetic for its kind of work.

Training takes its FLOPs at the throughput that real runs achieve, plus an overhead for each step. In batch
inference, reading tokens is bound by compute, and writing them also by memory bandwidth. Quantization takes
time in proportion to the model's size, at each algorithm's published pace.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuplan.forecast.priors.description import REFERENCE, Description, compute_speed, gpu
from gpuplan.model.forecasts import KNOT_SECONDS
from gpuplan.model.jobs import JobKind, JobSpec
from gpuplan.model.units import HOUR

START_UP_SECONDS = 30.0
ARITHMETIC_SPREAD = 1.0
# Users ask for a few times what they need, and a very long limit is usually just the queue's default.
SHARE_OF_LIMIT_USED = 0.3
LONGEST_GUESS = 12 * HOUR
_PRECISION_SLOWDOWN = {"fp32": 8.0, "tf32": 2.0, "fp8": 0.75}
USUAL_SEQ_LEN, USUAL_BATCH = 2048, 4

_SHARE_OF_PEAK = 0.5
_SEQUENCES_AT_ONCE = 64

# On an A100 with standard calibration. `benchmarks/run_time_priors.py` fits them to published timings.
SECONDS_PER_BILLION = {"bitsandbytes": 6.5, "awq": 73.4, "gptq": 104.8}
_CALIBRATION_WORK = {"none": 0.25, "light": 0.5, "standard": 1.0, "heavy": 3.0}
_WRITTEN_GB_PER_SECOND = 0.5
USUAL_BITS = 4


@dataclass(frozen=True, slots=True)
class Prior:
    """A log-normal guess at a job's run time.

    `spread` is the standard deviation of the natural log of the run time.

    `arithmetic` names the kind whose formula gave the median, if the job said enough for one.
    """

    median_seconds: float
    spread: float
    arithmetic: JobKind | None = None


def prior_of(job: JobSpec, description: Description) -> Prior:
    """From arithmetic if it can be, or else from the time limit, or else from nothing."""
    for kind, seconds in working_seconds(description, job.gpus).items():
        if seconds and seconds < KNOT_SECONDS[-1] and job.kind in (kind, None):
            return Prior(START_UP_SECONDS + seconds, ARITHMETIC_SPREAD, arithmetic=kind)
    if job.limit_seconds and job.limit_seconds > 0:
        return Prior(min(SHARE_OF_LIMIT_USED * job.limit_seconds, LONGEST_GUESS), spread=2.0)
    return Prior(HOUR, spread=2.5)


def working_seconds(job: Description, gpus: int) -> dict[JobKind, float | None]:
    """By each kind's formula, without start-up. None where the job says too little for it."""
    return {
        "quantization": quantization_seconds(job),
        "batch_inference": _batch_inference_seconds(job, gpus),
        "training": training_seconds(job, gpus),
    }


class TrainingConstants(NamedTuple):
    """The constants of the training formula, for an A100.

    `benchmarks/run_time_priors.py` fits them to published runs.
    """

    teraflops: float = 194.0
    half_speed_billions: float = 0.123  # a model of this size keeps the GPU half busy
    unfused_slowdown: float = 1.07
    step_seconds: float = 0.344
    gather_seconds_per_billion: float = 0.0166  # in each step, to gather sharded weights
    unfused_experts_step_seconds: float = 1.72


class Variant(NamedTuple):
    """A way to train, such as LoRA, and what it does to the work and the weights held."""

    adapter: bool
    work: float  # relative to supervised training on the same tokens
    frozen_copies: float  # of the weights, for reference, reward and teacher models


VARIANTS = {
    "full": Variant(adapter=False, work=1.0, frozen_copies=0),
    "continued_pretraining": Variant(adapter=False, work=1.0, frozen_copies=0),
    "lora": Variant(adapter=True, work=1.0, frozen_copies=0),
    "qlora": Variant(adapter=True, work=1.0, frozen_copies=0),
    "dora": Variant(adapter=True, work=1.4, frozen_copies=0),
    "dpo": Variant(adapter=False, work=1.3, frozen_copies=1),
    "dpo_lora": Variant(adapter=True, work=1.3, frozen_copies=0),
    "ppo": Variant(adapter=False, work=6.0, frozen_copies=2),
    "grpo": Variant(adapter=False, work=4.0, frozen_copies=1),
    "distillation": Variant(adapter=False, work=2.0, frozen_copies=4),
}
FITTED = TrainingConstants()


def training_seconds(job: Description, gpus: int, constants: TrainingConstants = FITTED) -> float | None:
    """None unless the job gives its model's size and its tokens."""
    if not job.params_b or not job.tokens:
        return None
    tokens_per_gpu = job.tokens / gpus
    each_token = _token_seconds(job, job.active_billions(job.params_b), constants)
    each_step = _step_seconds(job, job.params_b, gpus, constants)
    return tokens_per_gpu * (each_token + each_step / tokens_per_step(job)) * variant_of(job).work


def variant_of(job: Description) -> Variant:
    return VARIANTS[job.variant or ("lora" if job.lora_rank else "full")]


def tokens_per_step(job: Description) -> float:
    """On each GPU."""
    return (job.batch_per_gpu or USUAL_BATCH) * (job.seq_len or USUAL_SEQ_LEN)


def shards_weights(job: Description) -> bool:
    """A job that does not say is taken to shard, as large ones must."""
    return job.sharding in (None, "fsdp", "zero3")


def _token_seconds(job: Description, active_b: float, constants: TrainingConstants) -> float:
    # For each weight: 2 FLOPs forward, 2 backward, 2 for its own gradient and 2 to recompute activations.
    flops = 4 + 2 * (not variant_of(job).adapter) + 2 * (job.gradient_checkpointing is not False)
    slowdown = _PRECISION_SLOWDOWN.get(job.precision or "", 1.0)
    slowdown *= 1.0 if job.fused_kernels else constants.unfused_slowdown
    gigaflops = 1e3 * constants.teraflops * compute_speed(job.gpu_type) / slowdown
    return flops * (active_b + constants.half_speed_billions) / gigaflops


def _step_seconds(job: Description, params_b: float, gpus: int, constants: TrainingConstants) -> float:
    seconds = constants.step_seconds
    if gpus > 1 and (shards_weights(job) or not variant_of(job).adapter):
        seconds += constants.gather_seconds_per_billion * params_b * weight_bytes(job) / 2
    if job.active_billions(params_b) < params_b and not job.fused_kernels:
        seconds += constants.unfused_experts_step_seconds
    return seconds


def weight_bytes(job: Description) -> float:
    usual = 4 if job.variant == "qlora" else 32 if job.precision in ("fp32", "tf32") else 16
    return (job.base_bits or usual) / 8


def _batch_inference_seconds(job: Description, gpus: int) -> float | None:
    """None unless the job gives its model's size and its tokens in or out, each summed over the whole job."""
    tokens_in, tokens_out = job.tokens_in or 0.0, job.tokens_out or 0.0
    if not job.params_b or not tokens_in + tokens_out:
        return None
    gigaflops = 1e3 * REFERENCE.teraflops * compute_speed(job.gpu_type) * _SHARE_OF_PEAK
    computing = 2 * job.active_billions(job.params_b) * (tokens_in + tokens_out) / gigaflops
    # Each decoding step reads all the weights, for one more token of each sequence.
    weights_gb = job.params_b * served_bits(job) / 8
    gb_per_second = 1e3 * gpu(job.gpu_type).terabytes_per_second * _SHARE_OF_PEAK
    return (computing + tokens_out / _SEQUENCES_AT_ONCE * weights_gb / gb_per_second) / gpus


def served_bits(job: Description) -> float:
    return job.bits or job.base_bits or (8 if job.precision == "fp8" else 16)


def quantization_seconds(job: Description, pace: Mapping[str, float] = SECONDS_PER_BILLION) -> float | None:
    """None unless the job gives its model's size and its algorithm.

    Layers are quantized one after another, so more GPUs save no time.
    """
    if not job.params_b or not job.algorithm:
        return None
    calibration = "standard" if job.algorithm == "bitsandbytes" else job.calibration or "standard"
    quantizing = pace[job.algorithm] * _CALIBRATION_WORK[calibration] / compute_speed(job.gpu_type)
    writing = (job.bits or USUAL_BITS) / 8 / _WRITTEN_GB_PER_SECOND
    return job.params_b * (quantizing + writing)
