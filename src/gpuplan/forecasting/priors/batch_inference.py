"""Batch inference time: reading tokens is bound by compute, and writing them also by memory bandwidth."""

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.hardware import REFERENCE, compute_speed, gpu

_SHARE_OF_PEAK = 0.5
_SEQUENCES_AT_ONCE = 64


def batch_inference_seconds(job: Description, gpus: int) -> float | None:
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
