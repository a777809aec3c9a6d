"""Quantization time: in proportion to the model's size, at each algorithm's published pace."""

from collections.abc import Mapping

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.hardware import compute_speed

# On an A100 with standard calibration. `benchmarks/run_time_priors.py` fits them to published timings.
SECONDS_PER_BILLION = {"bitsandbytes": 6.5, "awq": 73.4, "gptq": 104.8}
_CALIBRATION_WORK = {"none": 0.25, "light": 0.5, "standard": 1.0, "heavy": 3.0}
_WRITTEN_GB_PER_SECOND = 0.5
USUAL_BITS = 4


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
