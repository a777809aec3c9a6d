"""The memory that a job needs on each GPU, and the smallest size on which it therefore fits.

A GB is 2³⁰ bytes, as in a GPU's name.
"""

from collections.abc import Iterable

from gpuplan.forecast.priors.description import GPUS, Description, gpu_name
from gpuplan.forecast.priors.run_time import (
    USUAL_BITS,
    USUAL_SEQ_LEN,
    served_bits,
    shards_weights,
    tokens_per_step,
    variant_of,
    weight_bytes,
)
from gpuplan.model.jobs import JobKind, JobSpec
from gpuplan.model.problem import doublings

RUNTIME_GB = 2.0
USUAL_RANK = 16
# The allocator cannot fill the gaps between its blocks.
_FRAGMENTATION = 1.1
_VOCABULARY = 128_000
_KEY_WIDTH = 1024  # with grouped-query attention
_CALIBRATION_TOKENS = 128 * 2048

EVERY_SIZE = tuple(doublings(1, 4096))


def needed_memory_gb(kind: JobKind, job: Description, gpus: int) -> float | None:
    """None unless the job gives its model's size."""
    if not job.params_b:
        return None
    tensors = {"training": _training, "batch_inference": _batch_inference, "quantization": _quantization}
    return RUNTIME_GB + _FRAGMENTATION * tensors[kind](job, job.params_b * 1e9, gpus) / 2**30


def _training(job: Description, params: float, gpus: int) -> float:
    variant, (width, layers) = variant_of(job), _shape(job, params)
    trained = 18 * (job.lora_rank or USUAL_RANK) * width * layers if variant.adapter else params
    weights = _weights(params, width, 8 * weight_bytes(job)) * (1 + variant.frozen_copies)
    kept = 34 * width * layers if job.gradient_checkpointing is False else 34 * width + 2 * width * layers
    logits = 0 if job.fused_kernels else 10 * _VOCABULARY
    return (
        weights / (gpus if shards_weights(job) else 1)
        + 2 * trained / (gpus if shards_weights(job) or job.sharding == "zero2" else 1)
        + _optimizer_bytes(job) * trained / (1 if job.sharding in ("none", "ddp") else gpus)
        + tokens_per_step(job) * (kept + logits)
    )


def _batch_inference(job: Description, params: float, gpus: int) -> float:
    """The least that it runs in: an engine fills what is left with more sequences' keys and values."""
    width, layers = _shape(job, params)
    one_sequence = (job.seq_len or USUAL_SEQ_LEN) * layers * 4 * _KEY_WIDTH
    return (_weights(params, width, served_bits(job)) + one_sequence) / gpus


def _quantization(job: Description, params: float, gpus: int) -> float:
    """bitsandbytes holds its whole result. The others hold one layer, its inputs, outputs and statistics."""
    width, layers = _shape(job, params)
    if job.algorithm == "bitsandbytes":
        return _weights(params, width, job.bits or USUAL_BITS) / gpus
    hessians = 3 * 4 * (4 * width) ** 2
    return 2 * params / layers + 4 * _CALIBRATION_TOKENS * width + hessians


def _shape(job: Description, params: float) -> tuple[float, float]:
    """A transformer has about 12 × layers × width² weights, and is about 128 times as wide as deep."""
    width = (job.active_billions(params / 1e9) * 1e9 * 128 / 12) ** (1 / 3)
    return width, width / 128


def _weights(params: float, width: float, bits: float) -> float:
    """Quantized weights carry scales, and the embeddings and the output layer stay at 16 bits."""
    if bits >= 16:
        return params * bits / 8
    unquantized = min(2 * _VOCABULARY * width, params)
    return 2 * unquantized + (params - unquantized) * (bits + 0.25) / 8


def _optimizer_bytes(job: Description) -> float:
    """Adam's two moments. Only plain bf16 training does without 32-bit moments and master weights."""
    return 4 if job.precision == "bf16" and job.sharding not in ("zero1", "zero2", "zero3") else 12


def gpu_memory_gb(gpu_type: str | None, stated: float | None = None) -> float | None:
    """What is stated, or else what a GPU of this type has. None if neither is known."""
    name = gpu_name(gpu_type or "")
    return stated or (GPUS[name].memory_gb if name else None)


def fewest_gpus(
    kind: JobKind, job: Description, memory_gb: float, sizes: Iterable[int] = EVERY_SIZE
) -> int | None:
    """The first of `sizes` that fits. None if none does, or if the job does not give its model's size."""
    for gpus in sizes:
        needed = needed_memory_gb(kind, job, gpus)
        if needed and needed <= memory_gb:
            return gpus
    return None


def smallest_size(job: JobSpec, gpu_type: str | None, memory_gb: float | None) -> int:
    """The smallest allowed size that fits a pool's GPUs. `job.gpus` if none does, or too little is known."""
    sizes = doublings(job.gpus, job.max_gpus)
    if len(sizes) == 1:
        return job.gpus
    description = Description.read(job.description)
    memory_gb = gpu_memory_gb(gpu_type or description.gpu_type, memory_gb)
    kind = _described_kind(job, description)
    if not kind or not memory_gb:
        return job.gpus
    return fewest_gpus(kind, description, memory_gb, sizes) or job.gpus


def _described_kind(job: JobSpec, description: Description) -> JobKind | None:
    """An adapter needs a fraction of full training's memory, so no job is enlarged on a guess at which."""
    described: dict[JobKind, object] = {
        "quantization": description.algorithm,
        "batch_inference": description.tokens_in or description.tokens_out or job.kind,
        "training": description.variant or description.lora_rank,
    }
    return next((kind for kind, said in described.items() if said and job.kind in (kind, None)), None)
