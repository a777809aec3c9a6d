"""Training time: the FLOPs at the throughput that real runs achieve, plus an overhead for each step."""

from typing import NamedTuple

from gpuplan.forecasting.priors.description import Description
from gpuplan.forecasting.priors.hardware import compute_speed


class Constants(NamedTuple):
    """For an A100. `benchmarks/run_time_priors.py` fits them to published runs."""

    teraflops: float = 194.0
    half_speed_billions: float = 0.123  # a model of this size keeps the GPU half busy
    unfused_slowdown: float = 1.07
    step_seconds: float = 0.344
    gather_seconds_per_billion: float = 0.0166  # in each step, to gather sharded weights
    unfused_experts_step_seconds: float = 1.72


class Variant(NamedTuple):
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
FITTED = Constants()
_PRECISION_SLOWDOWN = {"fp32": 8.0, "tf32": 2.0, "fp8": 0.75}
USUAL_SEQ_LEN, USUAL_BATCH = 2048, 4


def training_seconds(job: Description, gpus: int, constants: Constants = FITTED) -> float | None:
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


def _token_seconds(job: Description, active_b: float, constants: Constants) -> float:
    # For each weight: 2 FLOPs forward, 2 backward, 2 for its own gradient and 2 to recompute activations.
    flops = 4 + 2 * (not variant_of(job).adapter) + 2 * (job.gradient_checkpointing is not False)
    slowdown = _PRECISION_SLOWDOWN.get(job.precision or "", 1.0)
    slowdown *= 1.0 if job.fused_kernels else constants.unfused_slowdown
    gigaflops = 1e3 * constants.teraflops * compute_speed(job.gpu_type) / slowdown
    return flops * (active_b + constants.half_speed_billions) / gigaflops


def _step_seconds(job: Description, params_b: float, gpus: int, constants: Constants) -> float:
    seconds = constants.step_seconds
    if gpus > 1 and (shards_weights(job) or not variant_of(job).adapter):
        seconds += constants.gather_seconds_per_billion * params_b * weight_bytes(job) / 2
    if job.active_billions(params_b) < params_b and not job.fused_kernels:
        seconds += constants.unfused_experts_step_seconds
    return seconds


def weight_bytes(job: Description) -> float:
    usual = 4 if job.variant == "qlora" else 32 if job.precision in ("fp32", "tf32") else 16
    return (job.base_bits or usual) / 8
