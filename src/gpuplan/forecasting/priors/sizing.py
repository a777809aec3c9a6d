"""The smallest size on which a job fits in its GPUs' memory."""

from collections.abc import Iterable

from gpuplan.domain.problem import doublings
from gpuplan.domain.workloads import JobKind, Submission
from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.hardware import GPUS, gpu_name
from gpuplan.forecasting.priors.memory import needed_memory_gb

EVERY_SIZE = tuple(doublings(1, 4096))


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


def smallest_size(job: Submission, gpu_type: str | None, memory_gb: float | None) -> int:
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


def _described_kind(job: Submission, description: Description) -> JobKind | None:
    """An adapter needs a fraction of full training's memory, so no job is enlarged on a guess at which."""
    described: dict[JobKind, object] = {
        "quantization": description.algorithm,
        "batch_inference": description.tokens_in or description.tokens_out or job.kind,
        "training": description.variant or description.lora_rank,
    }
    return next((kind for kind, said in described.items() if said and job.kind in (kind, None)), None)
