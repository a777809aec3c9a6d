"""What synthetic jobs of each kind say of themselves, and the seconds that arithmetic gives them.

The constants are plausible for an A100. They are not measurements.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuplan.domain.units import DAY, MINUTE, Floats, Ints
from gpuplan.history.synthetic.dice import Dice

Work: TypeAlias = tuple[dict[str, NDArray[Any]], Floats]

MODEL_SIZES: Floats = np.array([0.5, 1.5, 3, 8, 14, 32, 70])
ACHIEVED_FLOPS = 130e12
# Variant: how often it is run, and its FLOPs for each parameter and token.
VARIANTS = {
    "full": (14, 6),
    "continued_pretraining": (6, 6),
    "lora": (28, 4.2),
    "qlora": (14, 5.6),
    "dora": (5, 5.4),
    "dpo": (7, 8),
    "dpo_lora": (7, 6.4),
    "ppo": (4, 30),
    "grpo": (8, 22),
    "distillation": (7, 10),
}
ADAPTERS = ("lora", "qlora", "dora", "dpo_lora")
SECONDS_PER_BILLION = {"bitsandbytes": 6, "awq": 110, "gptq": 150}
CALIBRATION_EFFORT = {"none": 1, "light": 0.5, "standard": 1, "heavy": 3}


def training(burst: Dice, job: Dice, gpus: Ints) -> Work:
    variant = burst.choice("variant", {name: weight for name, (weight, _) in VARIANTS.items()})
    adapter = np.isin(variant, ADAPTERS)
    params_b = _model_size(burst, largest=gpus * np.where(adapter, 14, 4))
    seq_len = burst.choice("seq_len", {512: 1, 1024: 2, 2048: 4, 4096: 4, 8192: 1})
    batch = job.choice("batch", {1: 2, 2: 3, 4: 3, 8: 2})
    precision = burst.choice("precision", {"bf16": 8, "fp16": 2})
    checkpointing = burst.chance("checkpointing", 0.6)
    sharding = np.where(
        gpus > 1, burst.choice("sharding", {"ddp": 3, "fsdp": 4, "zero2": 1, "zero3": 2}), "none"
    )
    flops = params_b * 1e9 * (_look_up(variant, {k: v for k, (_, v) in VARIANTS.items()}) + 2 * checkpointing)
    efficiency = np.where(np.isin(sharding, ("fsdp", "zero3")), 0.9, 0.95) ** np.log2(gpus)
    per_token = (flops / (ACHIEVED_FLOPS * efficiency) + 0.08 / (batch * seq_len)) / gpus
    tokens = _two_digits(_intended_seconds(burst, 80 * MINUTE * gpus**0.15, sigma=1.5) / per_token)
    columns = {
        "params_b": params_b,
        "variant": variant,
        "tokens": tokens,
        "seq_len": seq_len,
        "batch_per_gpu": batch,
        "precision": precision,
        "lora_rank": np.where(adapter, job.choice("rank", {8: 2, 16: 4, 32: 2, 64: 2}), np.nan),
        "sharding": sharding,
        "gradient_checkpointing": checkpointing,
    }
    return columns, _loading_seconds(params_b) + tokens * per_token


def batch_inference(burst: Dice, job: Dice, gpus: Ints) -> Work:
    params_b = _model_size(burst, largest=gpus * 32)
    written_per_read = 0.3 * burst.lognormal("answers", 0.8)
    # Writing a token is bound by memory, and costs several times what reading one does.
    per_token_read = 2e9 * params_b * (1 + 5 * written_per_read) / (ACHIEVED_FLOPS * gpus**0.9)
    seconds = _intended_seconds(burst, 40 * MINUTE, sigma=1.2) * job.lognormal("shard", 0.2)
    tokens_in = _two_digits(seconds / per_token_read)
    columns = {
        "params_b": params_b,
        "tokens_in": tokens_in,
        "tokens_out": _two_digits(tokens_in * written_per_read),
    }
    return columns, _loading_seconds(params_b) + tokens_in * per_token_read


def quantization(burst: Dice, job: Dice, gpus: Ints) -> Work:
    params_b = _model_size(burst, largest=gpus * 70)
    algorithm = burst.choice("algorithm", {"bitsandbytes": 2, "awq": 4, "gptq": 4})
    calibrated = algorithm != "bitsandbytes"
    calibration = np.where(calibrated, job.choice("tier", {"light": 3, "standard": 5, "heavy": 2}), "none")
    bits = np.where(algorithm == "awq", 4, job.choice("bits", {4: 3, 8: 1}))
    seconds = params_b * _look_up(algorithm, SECONDS_PER_BILLION) * _look_up(calibration, CALIBRATION_EFFORT)
    columns = {"params_b": params_b, "algorithm": algorithm, "calibration": calibration, "bits": bits}
    return columns, _loading_seconds(params_b) + seconds


def _model_size(burst: Dice, largest: Ints) -> Floats:
    """One of the three largest that fit."""
    fitting = np.searchsorted(MODEL_SIZES, largest, side="right") - 1
    return np.asarray(MODEL_SIZES[np.maximum(fitting - burst.position("model", [3, 4, 3]), 0)])


def _intended_seconds(burst: Dice, median: float | Floats, sigma: float) -> Floats:
    seconds = median * burst.lognormal("length", sigma)
    return np.asarray(MINUTE + seconds / np.hypot(1, seconds / (3 * DAY)))


def _loading_seconds(params_b: Floats) -> Floats:
    return 90 + 4 * params_b


def _two_digits(values: Floats) -> Floats:
    unit = 10 ** (np.floor(np.log10(values)) - 1)
    return np.asarray((values / unit).round() * unit)


def _look_up(names: NDArray[Any], table: dict[str, Any]) -> Floats:
    return np.asarray(np.select([names == name for name in table], list(table.values())), np.float64)
