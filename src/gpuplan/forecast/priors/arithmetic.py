"""The arithmetic that a run-time model was trained on, and so must be given when it forecasts."""

import re
from dataclasses import dataclass, replace

from gpuplan.forecast.priors.description import Description
from gpuplan.forecast.priors.gpus import REFERENCE, GpuTypes, find_gpu
from gpuplan.forecast.priors.inference import served_bits
from gpuplan.forecast.priors.run_time import (
    PRECISION_SLOWDOWN,
    Prior,
    bytes_per_weight,
    flops_per_weight,
    prior_from,
    prior_of,
    quantization_seconds,
    shards_weights,
    tokens_per_step,
    variant_of,
)
from gpuplan.model.jobs import JobKind, JobSpec

# What models of format 1 rest on. Each GPU has its teraflops and its terabytes a second.
_FIRST_GPUS = {
    "t4": (65, 0.32), "v100": (125, 0.9), "a10": (125, 0.6), "l4": (121, 0.3), "a40": (150, 0.7),
    "a6000": (155, 0.77), "l40": (181, 0.86), "l40s": (362, 0.86), "a100-40gb": (312, 1.55),
    "a100": (312, 2.0), "h100": (989, 3.35), "h200": (989, 4.8), "b200": (2250, 8.0), "mi300x": (1307, 5.3),
}  # fmt: skip
_FIRST_OTHER_NAMES = {"a10g": "a10", "v100s": "v100", "gh200": "h200", "gb200": "b200"}


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """Today's formulas with the `gpu_types` that a configuration describes, or those of a format 1 model."""

    gpu_types: GpuTypes = ()
    is_first_format: bool = False

    def read(self, job: JobSpec, description: Description, named_gpu: str) -> tuple[Description, Prior]:
        """A job's description and prior by this arithmetic. `named_gpu` is its GPU type in its own words."""
        if self.is_first_format:
            description = replace(description, gpu_type=_first_gpu_type(named_gpu))
            return description, prior_from(job, _first_seconds(description, job.gpus))
        gpu = find_gpu(named_gpu, self.gpu_types)
        description = replace(description, gpu_type=gpu.name if gpu else None)
        return description, prior_of(job, description, self.gpu_types)


BUILT_IN = Arithmetic()


def _first_gpu_type(text: str) -> str | None:
    """Release 0.1 knew fewer spellings, and took the rest for an A100."""
    words = [_FIRST_OTHER_NAMES.get(word, word) for word in re.findall(r"[a-z0-9]+", text.lower())]
    name = next((word for word in words if word in _FIRST_GPUS), None)
    return "a100-40gb" if name == "a100" and {"40gb", "40g", "40"} & set(words) else name


def _first_seconds(job: Description, gpus: int) -> dict[JobKind, float | None]:
    """The formulas of release 0.1, with their constants."""
    if not (params_b := job.params_b):
        return {}
    teraflops, terabytes_per_second = _FIRST_GPUS[job.gpu_type or "a100"]
    gpu, active_b = REFERENCE._replace(teraflops=teraflops), job.active_billions(params_b)

    written = job.tokens_out or 0.0
    computing = 2 * active_b * ((job.tokens_in or 0.0) + written) / (156e3 * gpu.speed)
    decoding = written / 64 * params_b * served_bits(job) / 8 / (500 * terabytes_per_second)

    slowdown = PRECISION_SLOWDOWN.get(job.precision or "", 1.0) * (1.0 if job.fused_kernels else 1.07)
    token = flops_per_weight(job) * (active_b + 0.123) * slowdown / (194e3 * gpu.speed)
    step = 0.344 + 1.72 * (active_b < params_b and not job.fused_kernels)
    if gpus > 1 and (shards_weights(job) or not variant_of(job).adapter):
        step += 0.0166 * params_b * bytes_per_weight(job) / 2
    return {
        "quantization": quantization_seconds(job, gpu),
        "batch_inference": (computing + decoding) / gpus,
        "training": (job.tokens or 0.0) / gpus * (token + step / tokens_per_step(job)) * variant_of(job).work,
    }
