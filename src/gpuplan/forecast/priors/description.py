"""What a job says about its work."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gpuplan.forecast.priors.gpus import GpuTypes, find_gpu

USUAL_SEQ_LEN = 2048

CHOICES = {
    "variant": (
        "full",
        "continued_pretraining",
        "lora",
        "qlora",
        "dora",
        "dpo",
        "dpo_lora",
        "ppo",
        "grpo",
        "distillation",
    ),
    "precision": ("fp32", "tf32", "fp16", "bf16", "fp8"),
    "sharding": ("none", "ddp", "zero1", "zero2", "zero3", "fsdp"),
    "algorithm": ("bitsandbytes", "awq", "gptq"),
    "calibration": ("none", "light", "standard", "heavy"),
}
RANGES = {
    "params_b": (1e-3, 1e4),
    "active_params_b": (1e-3, 1e4),
    "tokens": (1, 1e15),
    "seq_len": (1, 1e8),
    "batch_per_gpu": (1, 1e6),
    "base_bits": (1, 32),
    "lora_rank": (1, 1e4),
    "bits": (1, 16),
    "tokens_in": (0, 1e15),
    "tokens_out": (0, 1e15),
    "optimizer_bits": (8, 32),
    "cache_bits": (2, 32),
    "concurrency": (1, 1e7),
    "replica_gpus": (1, 4096),
}
# The run-time model's columns. A stored booster reads them by position, so none may be added or moved.
LEARNED = (
    "params_b", "active_params_b", "variant", "base_bits", "lora_rank", "tokens", "seq_len", "padding_free",
    "batch_per_gpu", "precision", "fused_kernels", "gradient_checkpointing", "sharding", "gpu_type",
    "algorithm", "calibration", "bits", "tokens_in", "tokens_out",
)  # fmt: skip
SWITCHES = ("gradient_checkpointing", "fused_kernels", "padding_free")
_TRUTH = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


@dataclass(frozen=True, slots=True)
class Description:
    """What a job says about its work. Users write it, so whatever makes no sense counts as missing."""

    params_b: float | None = None
    """The model's parameters, in billions. Without it there is no arithmetic."""
    active_params_b: float | None = None
    """The billions that a token passes through, in a mixture of experts. By default, all of them."""
    variant: str | None = None
    """The way of training. By default it is `lora` if there is a `lora_rank`, and otherwise `full`."""
    base_bits: float | None = None
    """Bits for each base weight. By default 4 for `qlora`, 32 for `fp32` and `tf32`, and otherwise 16."""
    lora_rank: float | None = None
    """The adapter's rank. By default 16."""
    tokens: float | None = None
    """The tokens trained on, over all epochs. Without it there is no arithmetic for training."""
    seq_len: float | None = None
    """Tokens in a sequence. In batch inference, those of a prompt and its answer. By default 2,048."""
    padding_free: bool | None = None
    """Whether sequences are packed. Only the trained model reads it, and the arithmetic does not."""
    batch_per_gpu: float | None = None
    """Sequences on each GPU in a training step. By default 4."""
    precision: str | None = None
    """The type that it computes in. By default, training takes 16 bits, and batch inference takes `bits` if
    the GPU can. In batch inference, `bf16` or `fp16` with fewer `bits` means that only the weights are
    quantized, as by AWQ or GPTQ."""
    fused_kernels: bool | None = None
    """Whether it uses fused kernels. By default it does not."""
    gradient_checkpointing: bool | None = None
    """Whether it recomputes activations to save memory. By default it does."""
    sharding: str | None = None
    """How weights, gradients and the optimizer's state are divided among GPUs. By default `fsdp`."""
    gpu_type: str | None = None
    """The GPU's name, such as `NVIDIA H100 80GB HBM3`. By default an 80 GB A100."""
    algorithm: str | None = None
    """The way of quantizing. Without it there is no arithmetic for quantization."""
    calibration: str | None = None
    """How much data calibrates the quantization. By default `standard`. `bitsandbytes` ignores it."""
    bits: float | None = None
    """Bits for each weight. Quantization writes 4 by default. Batch inference takes `base_bits`, or else 8 if
    `precision` is `fp8`, and otherwise 16."""
    tokens_in: float | None = None
    """The tokens that the whole job reads. Batch inference needs this or `tokens_out` for its arithmetic."""
    tokens_out: float | None = None
    """The tokens that the whole job writes."""
    optimizer_bits: float | None = None
    """Bits of Adam's state: 32 for mixed precision, the default; 16 for pure bf16; 8 for 8-bit Adam."""
    cache_bits: float | None = None
    """Bits for each cached key and value. By default 8 if it computes in 8 or fewer, and otherwise 16."""
    concurrency: float | None = None
    """The most requests in flight at once, over the whole job. By default, as many as fit."""
    replica_gpus: float | None = None
    """The GPUs that share one copy of the model. By default, whichever doubling is quickest."""

    @classmethod
    def read(cls, given: Mapping[str, object], gpu_types: GpuTypes = ()) -> "Description":
        known = cls.__dataclass_fields__
        return cls(**{name: _understood(name, x, gpu_types) for name, x in given.items() if name in known})

    def active_billions(self, params_b: float) -> float:
        """The parameters that each token passes through: fewer than all only in a mixture of experts."""
        return min(self.active_params_b or params_b, params_b)


def as_word(value: object) -> str:
    return re.sub(r"[\s-]+", "_", str(value).strip().lower())


def _understood(name: str, value: object, gpu_types: GpuTypes) -> Any:
    if name in RANGES:
        return _number(value, *RANGES[name])
    if name == "gpu_type":
        return gpu.name if (gpu := find_gpu(str(value), gpu_types)) else None
    word = as_word(value)
    if name in SWITCHES:
        return _TRUTH.get(word)
    return word if word in CHOICES[name] else None


def _number(value: object, least: float, most: float) -> float | None:
    try:
        number = float(str(value))
    except ValueError:
        return None
    return number if least <= number <= most else None
