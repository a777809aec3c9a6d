"""Synthetic jobs: teams submit bursts of siblings, mostly by day, at a rate that offers a chosen load.

Each kind of job describes its work, and arithmetic gives its run time. The constants are plausible for an
A100. They are not measurements.

In any one week, a small cluster's load can be a third above or below the chosen one.
"""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import JOB_COLUMNS, to_instants, to_times
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK, Floats, Instant, Ints
from gpuplan.simulation.synthetic.rng import KeyedRng

# Team: its share of the bursts, its usual priority, and how much slower than arithmetic its code runs.
TEAMS = {"research": (4, 2, 1.15), "product": (3, 3, 1.0), "platform": (2, 2, 0.9), "evaluation": (2, 1, 1.3)}
USERS_IN_A_TEAM = 4
BURST_SIZES = {1: 70, 2: 12, 3: 8, 4: 6, 8: 4}
LARGEST_BURST = max(BURST_SIZES)
SIBLING_SECONDS = 5
LIMITS = np.array([1, 2, 4, 8, 12, 24, 48, 96]) * HOUR
DESCRIBED, LIMITED, FAILING = 0.85, 0.8, 0.08
DESCRIPTION_COLUMNS = {
    "params_b": "float64",
    "variant": "str",
    "tokens": "float64",
    "seq_len": "float64",
    "batch_per_gpu": "float64",
    "precision": "str",
    "lora_rank": "float64",
    "sharding": "str",
    "gradient_checkpointing": "boolean",
    "algorithm": "str",
    "calibration": "str",
    "bits": "float64",
    "tokens_in": "float64",
    "tokens_out": "float64",
    "user": "str",
}

_Work: TypeAlias = tuple[dict[str, NDArray[Any]], Floats]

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


def _training(burst: KeyedRng, job: KeyedRng, gpus: Ints) -> _Work:
    variant = burst.choice("variant", {name: weight for name, (weight, _) in VARIANTS.items()})
    adapter = np.isin(variant, ADAPTERS)
    params_b = _model_size(burst, largest=gpus * np.where(adapter, 14, 4))
    seq_len = burst.choice("seq_len", {512: 1, 1024: 2, 2048: 4, 4096: 4, 8192: 1})
    batch = job.choice("batch", {1: 2, 2: 3, 4: 3, 8: 2})
    precision = burst.choice("precision", {"bf16": 8, "fp16": 2})
    checkpointing = burst.chance("checkpointing", 0.6)
    strategy = burst.choice("sharding", {"ddp": 3, "fsdp": 4, "zero2": 1, "zero3": 2})
    sharding = np.where(gpus > 1, strategy, "none")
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


def _batch_inference(burst: KeyedRng, job: KeyedRng, gpus: Ints) -> _Work:
    params_b = _model_size(burst, largest=gpus * 32)
    written_per_read = 0.3 * burst.lognormal("answers", 0.8)
    # Writing a token is bound by memory, and costs several times what reading one does.
    per_token_read = 2e9 * params_b * (1 + 5 * written_per_read) / (ACHIEVED_FLOPS * gpus**0.9)
    seconds = _intended_seconds(burst, 40 * MINUTE, sigma=1.2) * job.lognormal("shard", 0.2)
    tokens_in = _two_digits(seconds / per_token_read)
    tokens_out = _two_digits(tokens_in * written_per_read)
    columns = {"params_b": params_b, "tokens_in": tokens_in, "tokens_out": tokens_out}
    return columns, _loading_seconds(params_b) + tokens_in * per_token_read


def _quantization(burst: KeyedRng, job: KeyedRng, gpus: Ints) -> _Work:
    params_b = _model_size(burst, largest=gpus * 70)
    algorithm = burst.choice("algorithm", {"bitsandbytes": 2, "awq": 4, "gptq": 4})
    calibrated = algorithm != "bitsandbytes"
    calibration = np.where(calibrated, job.choice("tier", {"light": 3, "standard": 5, "heavy": 2}), "none")
    bits = np.where(algorithm == "awq", 4, job.choice("bits", {4: 3, 8: 1}))
    seconds = params_b * _look_up(algorithm, SECONDS_PER_BILLION) * _look_up(calibration, CALIBRATION_EFFORT)
    columns = {"params_b": params_b, "algorithm": algorithm, "calibration": calibration, "bits": bits}
    return columns, _loading_seconds(params_b) + seconds


# Kind: its share of the bursts, its largest size, and its work.
KINDS = {
    "training": (0.55, 64, _training),
    "batch_inference": (0.3, 8, _batch_inference),
    "quantization": (0.15, 1, _quantization),
}


def synthetic_jobs(
    settings: Settings, start: Instant, end: Instant, seed: int = 0, load: float = 0.95
) -> pd.DataFrame:
    """Jobs submitted from `start` until before `end`, each with its whole run time and its outcome.

    In the long run they offer `load` times the GPUs that the services' peaks leave.
    """
    sizes = _job_sizes(settings)
    bursts, times = np.empty(0, np.int64), np.empty(0)
    if (offered := load * sum(_spare_gpus(settings).values())) > 0:
        mean_interval = _gpu_seconds_of_a_burst(sizes) / offered
        bursts, times = _arrivals(str(seed), start - LARGEST_BURST * SIBLING_SECONDS, end, mean_interval)
    jobs = _jobs(str(seed), bursts, times, sizes)
    submitted = to_instants(jobs["submitted"])
    in_period = (submitted >= start) & (submitted < end)
    return jobs[in_period].sort_values("submitted", kind="stable", ignore_index=True)


def _spare_gpus(settings: Settings) -> dict[str, int]:
    spare = dict.fromkeys((group.pool for group in settings.nodes), 0)
    for group in settings.nodes:
        spare[group.pool] += group.count * group.gpus
    for service in settings.services:
        spare[service.pool] = max(spare[service.pool] - service.max_gpus, 0)
    return spare


def _job_sizes(settings: Settings) -> tuple[int, ...]:
    """Powers of two that fit one node or fill whole ones, and take at most half of a pool's spare GPUs."""
    spare = _spare_gpus(settings)

    def fits(size: int) -> bool:
        return any(
            2 * size <= spare[group.pool]
            and (size <= group.gpus or (size % group.gpus == 0 and size <= group.count * group.gpus))
            for group in settings.nodes
        )

    return (1, *filter(fits, (2, 4, 8, 16, 32, 64)))


@lru_cache(maxsize=16)
def _gpu_seconds_of_a_burst(sizes: tuple[int, ...]) -> float:
    count = 100_000
    sample = _jobs("sample", np.arange(count), np.zeros(count), sizes, described=False)
    return int((sample["gpus"] * sample["run_seconds"]).sum()) / count


def _arrivals(seed: str, start: Instant, end: Instant, mean_interval: float) -> tuple[Ints, Floats]:
    """Time is cut into numbered slots. Each may hold a burst, with a chance that follows the working week."""
    slot_seconds = mean_interval * _activity(np.arange(0, WEEK, MINUTE)).mean().round(6)
    rng = KeyedRng(seed, np.arange(math.floor(start / slot_seconds), math.ceil((end + 1) / slot_seconds)))
    times = np.floor((rng.keys + rng.uniform("moment")) * slot_seconds)
    happens = rng.chance("burst", _activity(times))
    return rng.keys[happens], times[happens]


def _activity(times: Floats) -> Floats:
    weekend = (times // DAY + 3) % 7 >= 5  # The epoch was a Thursday.
    by_hour = 0.55 + 0.35 * np.cos((times - 14 * HOUR) * math.tau / DAY)
    return np.asarray(by_hour * np.where(weekend, 0.5, 1))


def _jobs(
    seed: str, bursts: Ints, times: Floats, sizes: tuple[int, ...], described: bool = True
) -> pd.DataFrame:
    """The jobs of some bursts. Unless `described`, only their GPUs and run times, which is far quicker."""
    counts = KeyedRng(seed, bursts).choice("siblings", BURST_SIZES)
    sibling = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    burst = KeyedRng(seed, np.repeat(bursts, counts))
    job = KeyedRng(seed, burst.keys * LARGEST_BURST + sibling)
    team = burst.position("team", [share for share, _, _ in TEAMS.values()])
    _, priority, slowness = np.array(list(TEAMS.values()))[team].T
    users = [f"{name}-{number}" for name in TEAMS for number in range(USERS_IN_A_TEAM)]
    # Sweeps are of small jobs.
    largest = np.where(np.repeat(counts, counts) > 2, 2, max(sizes))
    work = _work(burst, job, sizes, largest, described)
    endings = _endings(burst, job, work["seconds"].to_numpy() * slowness)
    if not described:
        return work.assign(run_seconds=endings["run_seconds"])
    jobs = work.assign(
        id="job-" + pd.Series(job.keys).astype("str"),
        attempt=0,
        submitted=to_times(pd.Series(np.repeat(times, counts) + sibling * SIBLING_SECONDS)),
        started=to_times(pd.Series(np.nan, work.index)),
        team=pd.array(list(TEAMS), "str")[team],
        user=pd.array(users, "str")[team * USERS_IN_A_TEAM + burst.position("user", [1] * USERS_IN_A_TEAM)],
        priority=priority + burst.choice("urgency", {0: 8, 1: 1, 2: 1}),
        **endings,
    )
    columns = JOB_COLUMNS | DESCRIPTION_COLUMNS
    return jobs.reindex(columns=list(columns)).astype(columns)


def _work(
    burst: KeyedRng, job: KeyedRng, sizes: tuple[int, ...], largest: Ints, described: bool
) -> pd.DataFrame:
    kinds = burst.position("kind", [share for share, _, _ in KINDS.values()])
    tables = []
    for position, (kind, (_, most_gpus, describe)) in enumerate(KINDS.items()):
        rows = np.flatnonzero(kinds == position)
        own_burst, own_job = KeyedRng(burst.seed, burst.keys[rows]), KeyedRng(job.seed, job.keys[rows])
        weights = {size: 1 / size for size in sizes if size <= most_gpus}
        gpus = np.minimum(own_burst.choice("gpus", weights), largest[rows])
        columns, seconds = describe(own_burst, own_job, gpus)
        if not described:
            tables.append(pd.DataFrame({"gpus": gpus, "seconds": seconds}, rows))
            continue
        table = pd.DataFrame(columns, rows).astype({name: DESCRIPTION_COLUMNS[name] for name in columns})
        told = table[own_burst.chance("described", DESCRIBED)]
        tables.append(told.reindex(rows).assign(kind=kind, gpus=gpus, seconds=seconds))
    return pd.concat(tables).sort_index()


def _endings(burst: KeyedRng, job: KeyedRng, expected: Floats) -> dict[str, NDArray[Any]]:
    needed = expected * burst.lognormal("luck of the burst", 0.2) * job.lognormal("luck", 0.08)
    failed = job.chance("fails", FAILING)
    # Most failures come soon after the start.
    seconds = np.where(failed, 30 + needed * job.uniform("failure") ** 3, needed)
    asked = np.searchsorted(LIMITS[:-1], 1.5 * expected * burst.lognormal("caution", 0.6))
    limit = np.where(burst.chance("limited", LIMITED), LIMITS[asked], np.nan)
    outcome = np.select([seconds > limit, failed], ["timeout", "failed"], "completed")
    return {"run_seconds": np.fmin(seconds, limit).round(), "limit_seconds": limit, "outcome": outcome}


def _model_size(burst: KeyedRng, largest: Ints) -> Floats:
    """One of the three largest that fit."""
    fitting = np.searchsorted(MODEL_SIZES, largest, side="right") - 1
    return np.asarray(MODEL_SIZES[np.maximum(fitting - burst.position("model", [3, 4, 3]), 0)])


def _intended_seconds(burst: KeyedRng, median: float | Floats, sigma: float) -> Floats:
    seconds = median * burst.lognormal("length", sigma)
    return np.asarray(MINUTE + seconds / np.hypot(1, seconds / (3 * DAY)))


def _loading_seconds(params_b: Floats) -> Floats:
    return 90 + 4 * params_b


def _two_digits(values: Floats) -> Floats:
    unit = 10 ** (np.floor(np.log10(values)) - 1)
    return np.asarray((values / unit).round() * unit)


def _look_up(names: NDArray[Any], table: dict[str, Any]) -> Floats:
    return np.asarray(np.select([names == name for name in table], list(table.values())), np.float64)
