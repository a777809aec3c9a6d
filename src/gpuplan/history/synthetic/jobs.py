"""Synthetic jobs: teams submit bursts of siblings, mostly by day, at a rate that offers a chosen load."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpuplan.config.settings import Settings
from gpuplan.domain.units import DAY, HOUR, MINUTE, WEEK, Floats, Instant, Ints
from gpuplan.history.jobs import JOB_COLUMNS, to_instants, to_times
from gpuplan.history.synthetic import work
from gpuplan.history.synthetic.dice import Dice

# Team: its share of the bursts, its usual priority, and how much slower than arithmetic its code runs.
TEAMS = {"research": (4, 2, 1.15), "product": (3, 3, 1.0), "platform": (2, 2, 0.9), "evaluation": (2, 1, 1.3)}
USERS_IN_A_TEAM = 4
# Kind: its share of the bursts, its largest size, and its work.
KINDS = {
    "training": (0.55, 64, work.training),
    "batch_inference": (0.3, 8, work.batch_inference),
    "quantization": (0.15, 1, work.quantization),
}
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
    return jobs[(submitted >= start) & (submitted < end)].sort_values(
        "submitted", kind="stable", ignore_index=True
    )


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
    sample = _jobs("sample", np.arange(count), np.zeros(count), sizes)
    return int((sample["gpus"] * sample["run_seconds"]).sum()) / count


def _arrivals(seed: str, start: Instant, end: Instant, mean_interval: float) -> tuple[Ints, Floats]:
    """Time is cut into numbered slots. Each may hold a burst, with a chance that follows the working week."""
    slot_seconds = mean_interval * _activity(np.arange(0, WEEK, MINUTE)).mean().round(6)
    dice = Dice(seed, np.arange(math.floor(start / slot_seconds), math.ceil((end + 1) / slot_seconds)))
    times = np.floor((dice.keys + dice.uniform("moment")) * slot_seconds)
    happens = dice.chance("burst", _activity(times))
    return dice.keys[happens], times[happens]


def _activity(times: Floats) -> Floats:
    weekend = (times // DAY + 3) % 7 >= 5  # The epoch was a Thursday.
    return np.asarray(
        (0.55 + 0.35 * np.cos((times - 14 * HOUR) * math.tau / DAY)) * np.where(weekend, 0.5, 1)
    )


def _jobs(seed: str, bursts: Ints, times: Floats, sizes: tuple[int, ...]) -> pd.DataFrame:
    counts = Dice(seed, bursts).choice("siblings", BURST_SIZES)
    sibling = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    burst = Dice(seed, np.repeat(bursts, counts))
    job = Dice(seed, burst.keys * LARGEST_BURST + sibling)
    team = burst.position("team", [share for share, _, _ in TEAMS.values()])
    _, priority, slowness = np.array(list(TEAMS.values()))[team].T
    users = [f"{name}-{number}" for name in TEAMS for number in range(USERS_IN_A_TEAM)]
    # Sweeps are of small jobs.
    described = _described_work(
        burst, job, sizes, largest=np.where(np.repeat(counts, counts) > 2, 2, max(sizes))
    )
    jobs = described.assign(
        id="job-" + pd.Series(job.keys).astype("str"),
        attempt=0,
        submitted=to_times(pd.Series(np.repeat(times, counts) + sibling * SIBLING_SECONDS)),
        started=to_times(pd.Series(np.nan, described.index)),
        team=pd.array(list(TEAMS), "str")[team],
        user=pd.array(users, "str")[team * USERS_IN_A_TEAM + burst.position("user", [1] * USERS_IN_A_TEAM)],
        priority=priority + burst.choice("urgency", {0: 8, 1: 1, 2: 1}),
        **_endings(burst, job, described["seconds"].to_numpy() * slowness),
    )
    columns = JOB_COLUMNS | DESCRIPTION_COLUMNS
    return jobs.reindex(columns=list(columns)).astype(columns)


def _described_work(burst: Dice, job: Dice, sizes: tuple[int, ...], largest: Ints) -> pd.DataFrame:
    kinds = burst.position("kind", [share for share, _, _ in KINDS.values()])
    tables = []
    for position, (kind, (_, most_gpus, describe)) in enumerate(KINDS.items()):
        rows = np.flatnonzero(kinds == position)
        own_burst, own_job = Dice(burst.seed, burst.keys[rows]), Dice(job.seed, job.keys[rows])
        weights = {size: 1 / size for size in sizes if size <= most_gpus}
        gpus = np.minimum(own_burst.choice("gpus", weights), largest[rows])
        columns, seconds = describe(own_burst, own_job, gpus)
        table = pd.DataFrame(columns, rows).astype({name: DESCRIPTION_COLUMNS[name] for name in columns})
        told = table[own_burst.chance("described", DESCRIBED)]
        tables.append(told.reindex(rows).assign(kind=kind, gpus=gpus, seconds=seconds))
    return pd.concat(tables).sort_index()


def _endings(burst: Dice, job: Dice, expected: Floats) -> dict[str, NDArray[Any]]:
    needed = expected * burst.lognormal("luck of the burst", 0.2) * job.lognormal("luck", 0.08)
    failed = job.chance("fails", FAILING)
    # Most failures come soon after the start.
    seconds = np.where(failed, 30 + needed * job.uniform("failure") ** 3, needed)
    asked = np.searchsorted(LIMITS[:-1], 1.5 * expected * burst.lognormal("caution", 0.6))
    limit = np.where(burst.chance("limited", LIMITED), LIMITS[asked], np.nan)
    outcome = np.select([seconds > limit, failed], ["timeout", "failed"], "completed")
    return {"run_seconds": np.fmin(seconds, limit).round(), "limit_seconds": limit, "outcome": outcome}
