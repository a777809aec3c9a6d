"""The GPU memory that training needs, and so the smallest size that fits."""

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.hardware import gpu
from gpuplan.forecasting.priors.training import shards_weights, tokens_per_step, variant_of, weight_bytes

RUNTIME_GB = 2.0
LARGEST_SIZE = 4096
_USUAL_RANK, _USUAL_VOCABULARY = 16, 64_000


def training_memory_gb(job: Description, gpus: int) -> float | None:
    """On each GPU. None unless the job gives its model's size."""
    if not job.params_b:
        return None
    variant = variant_of(job)
    width, layers = _shape(job.active_billions(job.params_b))
    adapter_b = 18 * (job.lora_rank or _USUAL_RANK) * width * layers / 1e9
    trained_b = adapter_b if variant.adapter else job.params_b
    weights = job.params_b * weight_bytes(job) * (1 + variant.frozen_copies)
    gradients, optimizer = 2 * trained_b, _optimizer_bytes(job) * trained_b
    return (
        weights / (gpus if shards_weights(job) else 1)
        + gradients / (gpus if shards_weights(job) or job.sharding == "zero2" else 1)
        + optimizer / (1 if job.sharding in ("none", "ddp") else gpus)
        + _activations_gb(job, width, layers)
        + RUNTIME_GB
    )


def fewest_gpus(job: Description) -> int | None:
    """The smallest doubling on which it fits. None if there is none, or if the job does not say enough."""
    for doublings in range(LARGEST_SIZE.bit_length()):
        needed = training_memory_gb(job, 1 << doublings)
        if needed and needed <= gpu(job.gpu_type).memory_gb:
            return 1 << doublings
    return None


def _shape(params_b: float) -> tuple[float, float]:
    """A transformer has about 12 × layers × width² weights, and is about 128 times as wide as deep."""
    width = (params_b * 1e9 * 128 / 12) ** (1 / 3)
    return width, width / 128


def _optimizer_bytes(job: Description) -> float:
    """Adam's two moments. Only plain bf16 training does without 32-bit moments and master weights."""
    return 4 if job.precision == "bf16" and job.sharding not in ("zero1", "zero2", "zero3") else 12


def _activations_gb(job: Description, width: float, layers: float) -> float:
    kept = 34 * width * layers if job.gradient_checkpointing is False else 34 * width + 2 * width * layers
    logits = 0 if job.fused_kernels else 10 * _USUAL_VOCABULARY
    return tokens_per_step(job) * (kept + logits) / 1e9
