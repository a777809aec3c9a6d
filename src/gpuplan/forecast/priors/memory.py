"""The memory that a job needs on each GPU, and the smallest size on which it therefore fits.

A GB is 2³⁰ bytes, as in a GPU's name.
"""

from collections.abc import Iterable

from gpuplan.forecast.priors import inference
from gpuplan.forecast.priors.description import Description
from gpuplan.forecast.priors.gpus import GpuTypes, find_gpu, memory_gb_holding
from gpuplan.forecast.priors.run_time import (
    USUAL_BITS,
    bytes_per_weight,
    shards_weights,
    tokens_per_step,
    variant_of,
)
from gpuplan.forecast.priors.shape import Shape, shape_of
from gpuplan.model.jobs import JobKind, JobSpec
from gpuplan.model.problem import doublings

USUAL_RANK = 16
USUAL_OPTIMIZER_BITS = 32
_CALIBRATION_TOKENS = 128 * 2048

EVERY_SIZE = tuple(doublings(1, 4096))


def needed_memory_gb(kind: JobKind, job: Description, gpus: int, shape: Shape | None = None) -> float | None:
    """The memory that the job needs on each GPU, or None unless it gives its model's size."""
    if not (shape := shape_of(job, shape)):
        return None
    tensors = {"training": _training, "batch_inference": inference.least_bytes, "quantization": _quantization}
    return memory_gb_holding(tensors[kind](job, shape, gpus))


def _training(job: Description, shape: Shape, gpus: int) -> float:
    """The bytes of weights, gradients and Adam's state, as `sharding` divides each, and of activations.

    It runs low for long sequences. The likely causes are attention that is not fused, and the allocator's
    cache, which a reported figure includes though a job can do without it.
    """
    variant, width, layers = variant_of(job), shape.width, shape.layers
    trained = 18 * (job.lora_rank or USUAL_RANK) * width * layers if variant.adapter else shape.params
    weights = shape.weight_bytes(8 * bytes_per_weight(job)) * (1 + variant.frozen_copies)
    kept = 34 * width * layers if job.gradient_checkpointing is False else 34 * width + 2 * width * layers
    logits = 0 if job.fused_kernels else 10 * shape.vocabulary
    gradient, optimizer = _state_bytes(job)
    return (
        weights / (gpus if shards_weights(job) else 1)
        + gradient * trained / (gpus if shards_weights(job) or job.sharding == "zero2" else 1)
        + optimizer * trained / (1 if job.sharding in ("none", "ddp") else gpus)
        + tokens_per_step(job) * (kept + logits)
    )


def _state_bytes(job: Description) -> tuple[float, float]:
    """For each trained weight, its gradient and Adam's state.

    That state is two moments and, in mixed precision, a 32-bit master copy of the weight.
    """
    bits = job.optimizer_bits or USUAL_OPTIMIZER_BITS
    if job.precision in ("fp32", "tf32"):
        return 4, 2 * bits / 8
    return 2, 2 * bits / 8 + (4 if bits > 16 else 0)


def _quantization(job: Description, shape: Shape, gpus: int) -> float:
    """The bytes held: by bitsandbytes its whole result, and by the others one layer and its calibration."""
    if job.algorithm == "bitsandbytes":
        return shape.weight_bytes(job.bits or USUAL_BITS) / gpus
    hessians = 3 * 4 * (4 * shape.width) ** 2
    return 2 * shape.params / shape.layers + 4 * _CALIBRATION_TOKENS * shape.width + hessians


def gpu_memory_gb(
    gpu_type: str | None, stated: float | None = None, gpu_types: GpuTypes = ()
) -> float | None:
    """What is stated, or else what a GPU of this type has. None if neither is known."""
    gpu = find_gpu(gpu_type, gpu_types)
    return stated or (gpu.memory_gb if gpu else None)


def fewest_gpus(
    kind: JobKind,
    job: Description,
    memory_gb: float,
    sizes: Iterable[int] = EVERY_SIZE,
    shape: Shape | None = None,
) -> int | None:
    """The first of `sizes` that fits. None if none does, or if the job does not give its model's size."""
    for gpus in sizes:
        needed = needed_memory_gb(kind, job, gpus, shape)
        if needed and needed <= memory_gb:
            return gpus
    return None


def smallest_size(
    job: JobSpec, gpu_type: str | None, memory_gb: float | None, gpu_types: GpuTypes = ()
) -> int:
    """The smallest allowed size that fits a pool's GPUs. `job.gpus` if none does, or too little is known."""
    sizes = doublings(job.gpus, job.max_gpus)
    if len(sizes) == 1:
        return job.gpus
    description = Description.read(job.description, gpu_types)
    memory_gb = gpu_memory_gb(gpu_type or description.gpu_type, memory_gb, gpu_types)
    kind = _described_kind(job, description)
    if not kind or not memory_gb:
        return job.gpus
    return fewest_gpus(kind, description, memory_gb, sizes) or job.gpus


def _described_kind(job: JobSpec, description: Description) -> JobKind | None:
    """The kind of work, if the job says enough of it to size it.

    An adapter needs a fraction of full training's memory, so a job that does not say which is never enlarged.
    """
    described: dict[JobKind, object] = {
        "quantization": description.algorithm,
        "batch_inference": description.tokens_in or description.tokens_out or job.kind,
        "training": description.variant or description.lora_rank,
    }
    return next((kind for kind, said in described.items() if said and job.kind in (kind, None)), None)
