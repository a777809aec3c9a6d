"""What to expect of a job's run time before any history, from arithmetic for its kind of work.

Training takes its FLOPs at the throughput that real runs achieve, plus an overhead for each step.
Quantization takes time in proportion to the model's size, at each algorithm's published pace. Batch inference
has a module of its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gpuplan.forecast.priors.description import USUAL_SEQ_LEN, Description
from gpuplan.forecast.priors.gpus import REFERENCE, Gpu, GpuTypes, find_gpu
from gpuplan.forecast.priors.inference import inference_seconds
from gpuplan.forecast.priors.shape import Shape, shape_of
from gpuplan.model.forecasts import KNOT_SECONDS
from gpuplan.model.jobs import JobKind, JobSpec
from gpuplan.model.units import HOUR

START_UP_SECONDS = 30.0
ARITHMETIC_SPREAD = 1.0
# Users ask for a few times what they need, and a very long limit is usually just the queue's default.
SHARE_OF_LIMIT_USED = 0.3
LONGEST_GUESS = 12 * HOUR
PRECISION_SLOWDOWN = {"fp32": 8.0, "tf32": 2.0, "fp8": 0.75}
USUAL_BATCH = 4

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


def prior_of(job: JobSpec, description: Description, gpu_types: GpuTypes = ()) -> Prior:
    """A job's prior on the GPU type that it names, or else on an A100."""
    gpu = find_gpu(description.gpu_type, gpu_types) or REFERENCE
    return prior_from(job, working_seconds(description, job.gpus, gpu))


def prior_from(job: JobSpec, working: Mapping[JobKind, float | None]) -> Prior:
    """The prior from the job's arithmetic, or else from its time limit, or else a wide one around an hour."""
    for kind, seconds in working.items():
        if seconds and seconds < KNOT_SECONDS[-1] and job.kind in (kind, None):
            return Prior(START_UP_SECONDS + seconds, ARITHMETIC_SPREAD, arithmetic=kind)
    if job.limit_seconds and job.limit_seconds > 0:
        return Prior(min(SHARE_OF_LIMIT_USED * job.limit_seconds, LONGEST_GUESS), spread=2.0)
    return Prior(HOUR, spread=2.5)


def working_seconds(
    job: Description, gpus: int, gpu: Gpu, shape: Shape | None = None
) -> dict[JobKind, float | None]:
    """The run time by each kind's formula, without start-up. None where the job says too little for it."""
    return {
        "quantization": quantization_seconds(job, gpu),
        "batch_inference": inference_seconds(job, gpus, gpu, shape),
        "training": training_seconds(job, gpus, gpu, shape),
    }


class TrainingConstants(NamedTuple):
    """The constants of the training formula, for an A100.

    `benchmarks/run_time_priors.py` fits them to published runs.
    """

    teraflops: float = 206.0
    unfused_slowdown: float = 1.1
    step_seconds: float = 0.301
    synchronizing_seconds: float = 0.179  # more in each step, on several GPUs
    unfused_experts_step_seconds: float = 1.73


class Variant(NamedTuple):
    """A way to train, such as LoRA, and what it does to the work and the weights held."""

    adapter: bool
    work: float  # relative to supervised training on the same tokens
    frozen_copies: float  # of the weights, for reference, reward and teacher models


# Only `full`, `lora` and `qlora` were measured. The other factors are assumed.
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


def training_seconds(
    job: Description, gpus: int, gpu: Gpu, shape: Shape | None = None, constants: TrainingConstants = FITTED
) -> float | None:
    """The time that training takes, or None unless the job gives its model's size and its tokens.

        step    = the longer of computing and gathering weights, plus an overhead
        seconds = tokens / (gpus × tokens in a step) × step × the variant's work

    Nodes are taken to be joined as well as one node's GPUs. Tensor and pipeline parallelism are not modelled.
    """
    if not job.tokens or not (shape := shape_of(job, shape)):
        return None
    computing = tokens_per_step(job) * _token_seconds(job, shape, gpu, constants)
    # A layer's weights travel while the layer before it computes.
    each_step = max(computing, _gathering_seconds(job, shape, gpus, gpu))
    each_step += _overhead_seconds(job, shape, gpus, gpu, constants)
    return job.tokens / gpus / tokens_per_step(job) * each_step * variant_of(job).work


def variant_of(job: Description) -> Variant:
    return VARIANTS[job.variant or ("lora" if job.lora_rank else "full")]


def tokens_per_step(job: Description) -> float:
    """The tokens that each GPU takes in one training step."""
    return (job.batch_per_gpu or USUAL_BATCH) * (job.seq_len or USUAL_SEQ_LEN)


def shards_weights(job: Description) -> bool:
    """Whether the weights are divided among the GPUs. A job that does not say does so, as large ones must."""
    return job.sharding in (None, "fsdp", "zero3")


def flops_per_weight(job: Description) -> int:
    """A token's FLOPs for each weight: 2 forward, 2 backward, 2 for its gradient and 2 for recomputing."""
    return 4 + 2 * (not variant_of(job).adapter) + 2 * (job.gradient_checkpointing is not False)


def _token_seconds(job: Description, shape: Shape, gpu: Gpu, constants: TrainingConstants) -> float:
    attention = 2 * shape.attention_width * shape.attended((job.seq_len or USUAL_SEQ_LEN) / 2)  # as weights
    precision = "bf16" if job.precision == "fp8" and not gpu.fp8_teraflops else job.precision
    slowdown = PRECISION_SLOWDOWN.get(precision or "", 1.0)
    slowdown *= 1.0 if job.fused_kernels else constants.unfused_slowdown
    flops = flops_per_weight(job) * (shape.active_params + attention)
    return flops * slowdown / (1e12 * constants.teraflops * gpu.speed)


def _gathering_seconds(job: Description, shape: Shape, gpus: int, gpu: Gpu) -> float:
    """The time in each step to move sharded weights twice, and gradients once, over the GPUs' link.

    Experts stay on their own GPUs and tokens go to them, so a mixture moves only its active weights.
    """
    weights, gradients = 2 * bytes_per_weight(job) * shards_weights(job), 2 * (not variant_of(job).adapter)
    return (weights + gradients) * shape.active_params * (1 - 1 / gpus) / (1e9 * gpu.link_gb_per_second / 2)


def _overhead_seconds(
    job: Description, shape: Shape, gpus: int, gpu: Gpu, constants: TrainingConstants
) -> float:
    seconds = constants.step_seconds + constants.synchronizing_seconds * (gpus > 1)
    # Faster memory shortens the optimizer's step. Slower memory hides behind the host's launching of kernels.
    seconds *= min(1.0, REFERENCE.memory_gb_per_second / gpu.memory_gb_per_second)
    loops_over_experts = shape.active_params < shape.params and not job.fused_kernels
    return seconds + constants.unfused_experts_step_seconds * loops_over_experts


def bytes_per_weight(job: Description) -> float:
    usual = 4 if job.variant == "qlora" else 32 if job.precision in ("fp32", "tf32") else 16
    return (job.base_bits or usual) / 8


def quantization_seconds(
    job: Description, gpu: Gpu, pace: Mapping[str, float] = SECONDS_PER_BILLION
) -> float | None:
    """The time that quantizing takes, or None unless the job gives its model's size and its algorithm.

        seconds = params_b × (the algorithm's pace × the calibration's work / the GPU's speed + writing)

    Layers are quantized one after another, so more GPUs save no time.
    """
    if not job.params_b or not job.algorithm:
        return None
    calibration = "standard" if job.algorithm == "bitsandbytes" else job.calibration or "standard"
    quantizing = pace[job.algorithm] * _CALIBRATION_WORK[calibration] / gpu.speed
    writing = (job.bits or USUAL_BITS) / 8 / _WRITTEN_GB_PER_SECOND
    return job.params_b * (quantizing + writing)
