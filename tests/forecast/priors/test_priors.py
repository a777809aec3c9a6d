import math

import pytest

from gpuplan.forecast.priors.description import CHOICES, Description
from gpuplan.forecast.priors.gpus import GPUS
from gpuplan.forecast.priors.memory import fewest_gpus, needed_memory_gb, smallest_size
from gpuplan.forecast.priors.run_time import prior_of, training_seconds
from gpuplan.model.jobs import JobSpec
from gpuplan.model.units import HOUR, MINUTE

LORA = {"variant": "lora", "params_b": 8, "tokens": 2e8, "fused_kernels": True, "precision": "bf16"}
GPTQ = {"algorithm": "gptq", "params_b": 70}
ANSWERS = {"params_b": 8, "tokens_in": 1e8, "tokens_out": 1e7}


def prior(said, gpus=1, **more):
    return prior_of(JobSpec("job", gpus, submitted=0, description=said, **more), Description.read(said))


def seconds(said, gpus=1):
    return prior(said, gpus).median_seconds


def test_lora_on_8b_and_200m_tokens_takes_fifteen_and_a_half_hours():
    # 6 FLOPs × (8e9 weights + 0.31e9 for attention) × 2e8 at 206 TFLOP/s is 13.4 h, and 24,414 steps of
    # 0.301 s are 2.0 h.
    assert seconds(LORA) == pytest.approx(15.5 * HOUR, rel=0.01)


def test_gptq_on_70b_takes_two_hours_on_any_number_of_gpus():
    # 70 × (104.8 s + 1 s to write).
    assert seconds(GPTQ) == seconds(GPTQ, gpus=8) == pytest.approx(124 * MINUTE, rel=0.01)


@pytest.mark.parametrize("said", [LORA, ANSWERS])
def test_twice_the_gpus_are_a_little_less_than_twice_as_fast(said):
    assert 1.8 < seconds(said) / seconds(said, gpus=2) < 2


@pytest.mark.parametrize(
    ("said", "slower"),
    [
        (LORA, {"variant": "full"}),
        (LORA, {"variant": "grpo"}),
        (LORA, {"precision": "fp32"}),
        (LORA, {"batch_per_gpu": 1}),
        (LORA, {"gpu_type": "Tesla V100-SXM2-32GB"}),
        (LORA | {"gpu_type": "NVIDIA H100 80GB HBM3"}, {"gpu_type": "A100"}),
        (LORA | {"active_params_b": 2}, {"active_params_b": 8}),
        (GPTQ, {"calibration": "heavy"}),
        (GPTQ, {"bits": 8}),
        (GPTQ | {"algorithm": "bitsandbytes"}, {"algorithm": "awq"}),
        (ANSWERS, {"tokens_in": 1e7, "tokens_out": 1e8}),
    ],
)
def test_more_work_takes_longer(said, slower):
    assert seconds(said | slower) > seconds(said)


@pytest.mark.parametrize("variant", CHOICES["variant"])
def test_each_of_the_ten_variants_has_a_time_and_a_size(variant):
    said = LORA | {"variant": variant}
    assert prior(said).arithmetic == "training"
    assert fewest_gpus("training", Description.read(said), 80) in (1, 2, 4)


@pytest.mark.parametrize("nonsense", ["", "big", -8, 0, math.nan, math.inf, 8e9, True, None])
def test_nonsense_is_missing(nonsense):
    columns = ("params_b", "variant", "gpu_type", "algorithm", "bits")
    assert Description.read(dict.fromkeys(columns, nonsense)) == Description()
    assert prior(LORA | {"params_b": nonsense}) == prior({})


def test_values_are_read_as_people_write_them():
    said = {
        "variant": " DPO-LoRA",
        "params_b": "8",
        "padding_free": "Yes",
        "gpu_type": "NVIDIA A100-SXM4-40GB",
    }
    assert Description.read(said) == Description(
        8, variant="dpo_lora", padding_free=True, gpu_type="a100-40gb"
    )


def test_a_job_is_not_given_another_kinds_arithmetic():
    assert prior(LORA, kind="quantization").arithmetic is None


def test_a_limit_answers_only_where_arithmetic_cannot():
    assert prior({}, limit_seconds=10 * HOUR).median_seconds == 3 * HOUR
    assert prior(GPTQ, limit_seconds=10 * HOUR) == prior(GPTQ)


@pytest.mark.parametrize(
    ("said", "gpus"),
    [
        ({"variant": "qlora"}, 1),  # 35 GB of weights
        ({"variant": "lora"}, 2),  # 140 GB
        ({"variant": "full", "sharding": "zero3"}, 16),  # 1,120 GB with gradients and Adam
        ({"variant": "full", "sharding": "ddp"}, None),
    ],
)
def test_memory_sets_the_smallest_size_for_70b(said, gpus):
    short = {"params_b": 70, "seq_len": 1024, "batch_per_gpu": 1}
    assert fewest_gpus("training", Description.read(said | short), 80) == gpus


@pytest.mark.parametrize(
    ("said", "bytes_each", "gpus"),
    [
        ({}, 16, 2),
        ({"precision": "bf16"}, 16, 2),
        ({"precision": "fp32"}, 16, 2),
        ({"precision": "bf16", "optimizer_bits": 16}, 8, 1),
        ({"optimizer_bits": 8}, 6, 1),
    ],
)
def test_a_full_fine_tune_keeps_32_bit_optimizer_state_unless_told_otherwise(said, bytes_each, gpus):
    job = Description.read({"params_b": 6.7, "seq_len": 1, "batch_per_gpu": 1} | said)
    assert needed_memory_gb("training", job, 1) == pytest.approx(
        2 + 1.1 * bytes_each * 6.7e9 / 2**30, abs=0.1
    )
    assert fewest_gpus("training", job, 80) == gpus


def test_idle_experts_cost_memory_but_no_time():
    small = Description(params_b=21, active_params_b=5, tokens=1e9, fused_kernels=True)
    large = Description(params_b=671, active_params_b=5, tokens=1e9, fused_kernels=True)
    assert training_seconds(large, 64, GPUS["h100"]) == training_seconds(small, 64, GPUS["h100"])
    assert needed_memory_gb("training", large, 64) > 5 * needed_memory_gb("training", small, 64)


def test_a_slow_link_shows_only_when_a_step_is_too_short_to_hide_it():
    def slowdown(seq_len):
        job = Description(params_b=70, tokens=1e9, seq_len=seq_len, batch_per_gpu=1)
        return training_seconds(job, 8, GPUS["h800"]) / training_seconds(job, 8, GPUS["h100"])

    assert slowdown(256) > 1.5
    assert slowdown(8192) == 1


def test_a_job_of_unknown_size_has_no_memory_forecast():
    assert needed_memory_gb("training", Description(), 1) is None
    assert fewest_gpus("training", Description(), 80) is None


LORA_70B = {"variant": "lora", "params_b": 70, "seq_len": 1024, "batch_per_gpu": 1}


@pytest.mark.parametrize(
    ("said", "gpu_type", "memory_gb", "size"),
    [
        (LORA_70B, "H100", None, 2),
        (LORA_70B, "B200", None, 1),
        (LORA_70B, "H100", 48, 4),  # what the pool states wins
        (LORA_70B | {"gpu_type": "L40S"}, None, None, 4),
        (ANSWERS | {"params_b": 70}, "H100", None, 2),
        (GPTQ, "H100", None, 1),  # a layer at a time
        (LORA_70B, "T4", None, 1),  # no allowed size fits
        (LORA_70B, "a GPU of the future", None, 1),
        ({"params_b": 13, "tokens": 1e9}, "H100", None, 1),  # it may train only an adapter
        ({}, "H100", None, 1),
    ],
)
def test_the_smallest_allowed_size_that_fits(said, gpu_type, memory_gb, size):
    assert (
        smallest_size(JobSpec("job", 1, submitted=0, max_gpus=8, description=said), gpu_type, memory_gb)
        == size
    )


def test_a_job_gets_only_a_size_that_it_allows():
    assert smallest_size(JobSpec("job", 1, submitted=0, description=LORA_70B), "H100", None) == 1
    assert smallest_size(JobSpec("job", 3, submitted=0, max_gpus=12, description=LORA_70B), None, 40) == 6
