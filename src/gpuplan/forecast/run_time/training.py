"""Training the run-time model: a classifier of whether a job outlasts each bin, from the baseline's odds.

It is kept only if it beats the baseline on the latest jobs, when fitted to the earlier ones.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OrdinalEncoder

from gpuplan.forecast.boosting import REPEATABLE, lightgbm, raw_scores
from gpuplan.forecast.priors.arithmetic import Arithmetic
from gpuplan.forecast.priors.gpus import GpuTypes
from gpuplan.forecast.run_time import baseline
from gpuplan.forecast.run_time.baseline import BIN_ENDS, baseline_hazards
from gpuplan.forecast.run_time.correction import in_doubt, log_odds
from gpuplan.forecast.run_time.features import CATEGORICAL, COLUMNS, FALLING, RISING, Codes, features, stated
from gpuplan.forecast.run_time.history_index import (
    RAN_ITS_COURSE,
    JobHistoryIndex,
    JobProfile,
    PeerQuery,
    recent,
)
from gpuplan.forecast.run_time.model import Manifest, Parameters, RunTimeModel
from gpuplan.ingest.jobs import as_of, to_instants
from gpuplan.model.forecasts import KNOT_SECONDS
from gpuplan.model.units import DAY, MINUTE, WEEK, Floats, Instant, iso

FEWEST_ENDINGS = 50
TAIL_FROM = 3 * DAY
EARLIER_BIN_WORTH = 10.0  # endings
HELD_OUT = 0.25
# The share of the correction that applies. The best share on held-out jobs says little about the next day's.
BLEND = 0.5
# A booster passes its trial if this share of its correction helps on jobs that it has not seen.
TRIAL_BLEND = 0.1
ROUNDS, TRIAL_ROUNDS = 30, 8
BOOSTING: Parameters = {
    "objective": "cross_entropy",
    "num_iterations": ROUNDS,
    "learning_rate": 0.2,
    "num_leaves": 24,
    "min_data_in_leaf": 50,
    "lambda_l2": 30.0,
    "feature_fraction_bynode": 0.2,
    "max_bin": 31,
    "bin_construct_sample_cnt": 1000,
}
_MONOTONE = {"monotone_constraints": [(name in RISING) - (name in FALLING) for name in COLUMNS]}

# These caps hold the cost of a fit steady, however long the history is.
MOST_AT_SUBMISSION = 6000
MOST_LATER = 1500
SHORTEST_DELAY, LONGEST_DELAY = 2 * MINUTE, 4 * DAY
HALF_WEIGHT_AGE = 2 * WEEK
BURST_SECONDS = 30 * MINUTE
BURST_DISCOUNT = 0.15
# The arrays of this many examples fit in the processor's cache.
AT_ONCE = 200


class Examples(NamedTuple):
    """The baseline's hazards for each example, and the booster's inputs for the bins `asked` about."""

    hazards: Floats
    asked: NDArray[np.bool_]
    features: NDArray[np.float32]


class Rows(NamedTuple):
    """A row for each example and each bin asked about, in order of submission."""

    features: NDArray[np.float32]
    outlasted: Floats
    log_odds: Floats
    weight: Floats
    described: NDArray[np.bool_]


def train(jobs: pd.DataFrame, now: Instant, gpu_types: GpuTypes = ()) -> RunTimeModel:
    """Learn from the job table as it stood at `now`. Any amount of history will do, even none."""
    known = recent(as_of(jobs, now))
    endings = int(known["outcome"].isin(RAN_ITS_COURSE).sum())
    facts: Parameters = {"as_of": iso(now), "jobs": len(known), "endings": endings}
    if endings < FEWEST_ENDINGS:
        return RunTimeModel(manifest=Manifest(parameters=facts, gpu_types=gpu_types))
    index, chosen = JobHistoryIndex(known), _choose_jobs(known, now)
    arithmetic = RunTimeModel.untrained(gpu_types).arithmetic
    profiles = [index.profiles[row].under(arithmetic) for row in chosen.index]
    codes = _codes(set(profiles))
    parts = [slice(first, first + AT_ONCE) for first in range(0, len(chosen), AT_ONCE)]
    batches = [_examples(index, chosen.iloc[part], profiles[part], codes, arithmetic) for part in parts]
    examples = Examples._make(map(np.concatenate, zip(*batches, strict=True)))
    tail = _tail(chosen, examples.hazards)
    chosen = chosen.assign(described=[bool(profile.prior.arithmetic) for profile in profiles])
    booster, described_blend = _proven_booster(_rows(chosen, examples, tail))
    manifest = Manifest(
        parameters=facts | {"examples": len(chosen)} | BOOSTING,
        codes=codes,
        familiar=_familiar(profiles),
        tail=tuple(tail.tolist()),
        blend=BLEND if booster else 0.0,
        described_blend=described_blend,
        gpu_types=gpu_types,
    )
    return RunTimeModel(booster, manifest)


def _examples(
    index: JobHistoryIndex,
    chosen: pd.DataFrame,
    profiles: Sequence[JobProfile],
    codes: Codes,
    arithmetic: Arithmetic,
) -> Examples:
    wanted = zip(chosen["id"].tolist(), chosen["submitted"], profiles, chosen["asked"], strict=True)
    evidence = index.evidence([PeerQuery(*query) for query in wanted], arithmetic)
    base = baseline_hazards([profile.prior for profile in profiles], evidence)
    asked = in_doubt(base.hazards) & (np.arange(baseline.BINS) % 2 == chosen["parity"].to_numpy()[:, None])
    return Examples(baseline.bounded(base.hazards), asked, features(profiles, evidence, base, codes)[asked])


def _tail(chosen: pd.DataFrame, hazards: Floats) -> Floats:
    """Calibrate the last bins on the whole cluster, since too few jobs reach them for trees to split on.

    A bin with little evidence keeps the ratio of the one before.
    """
    is_long = (chosen["seconds"] > TAIL_FROM).to_numpy()
    seconds, exact, weight = (chosen[name].to_numpy()[is_long] for name in ("seconds", "exact", "weight"))
    ended = np.bincount(baseline.BIN_OF_CELL[baseline.cell(seconds)], weight * exact, baseline.BINS)
    expected = weight @ baseline.by_bin(hazards[is_long] * baseline.share_lived(seconds))
    ratios = np.ones(baseline.BINS)
    for late in np.flatnonzero(KNOT_SECONDS[baseline.BIN_STARTS] > TAIL_FROM):
        borrowed = EARLIER_BIN_WORTH * ratios[late - 1]
        ratios[late] = (ended[late] + borrowed) / (expected[late] + EARLIER_BIN_WORTH)
    return np.log(ratios)


def _rows(chosen: pd.DataFrame, examples: Examples, tail: Floats) -> Rows:
    """The booster's rows. Past a lower bound the outcome is unknown, so the label is the baseline's."""
    hazards = examples.hazards * np.exp(tail)[baseline.BIN_OF_CELL]
    seconds, exact, weight = (chosen[name].to_numpy() for name in ("seconds", "exact", "weight"))
    example, bins = examples.asked.nonzero()
    by_end = hazards.cumsum(axis=1)[example, BIN_ENDS[bins]]
    lived = (hazards * baseline.share_lived(seconds)).sum(axis=1)[example]
    unseen = np.where(exact[example], 0.0, np.exp(np.minimum(lived - by_end, 0.0)))
    outlasted = np.where(seconds[example] > KNOT_SECONDS[BIN_ENDS[bins]], 1.0, unseen)
    described = chosen["described"].to_numpy()[example]
    return Rows(examples.features, outlasted, log_odds(by_end), weight[example], described)


def _proven_booster(rows: Rows) -> tuple[lightgbm.Booster | None, float | None]:
    """The booster, if one that saw only the earlier jobs beats the baseline on the latest.

    With it comes a blend of 1 for described jobs, if the whole correction beats the usual share on them.
    """
    if len(rows.weight) < FEWEST_ENDINGS:
        return None, None
    data = lightgbm.Dataset(
        rows.features,
        label=rows.outlasted,
        weight=rows.weight,
        init_score=rows.log_odds,
        feature_name=list(COLUMNS),
        categorical_feature=list(CATEGORICAL),
        params=BOOSTING | REPEATABLE,
    )
    earlier, later = train_test_split(np.arange(len(rows.weight)), test_size=HELD_OUT, shuffle=False)
    trial, latest = (
        _boost(data.subset(earlier.tolist()), TRIAL_ROUNDS),
        Rows._make(part[later] for part in rows),
    )
    cautious, usual, whole = _gains(trial, latest, (TRIAL_BLEND, BLEND, 1.0))
    if cautious.sum() <= 0:
        return None, None
    return _boost(data, ROUNDS), 1.0 if (whole - usual)[latest.described].sum() > 0 else None


def _boost(data: lightgbm.Dataset, rounds: int) -> lightgbm.Booster:
    return lightgbm.train({**BOOSTING, **REPEATABLE, **_MONOTONE, "num_iterations": rounds}, data)


def _gains(booster: lightgbm.Booster, rows: Rows, blends: Sequence[float]) -> Floats:
    """For each blend and row, by how much the booster raises the log likelihood above the baseline's."""
    plain, boosted = expit(rows.log_odds), expit(rows.log_odds + raw_scores(booster, rows.features))
    change = np.outer(blends, boosted - plain)
    gains = rows.outlasted * np.log1p(change / plain) + (1 - rows.outlasted) * np.log1p(-change / (1 - plain))
    return np.asarray(gains * rows.weight)


def _codes(profiles: Iterable[JobProfile]) -> dict[str, dict[str, int]]:
    """The encoder's result as plain data: it is stored as JSON, and read for one job at a time."""
    values = np.array([[stated(profile, name) or "" for name in CATEGORICAL] for profile in profiles], object)
    return {
        name: {value: code for code, value in enumerate(categories) if value}
        for name, categories in zip(CATEGORICAL, OrdinalEncoder().fit(values).categories_, strict=True)
    }


def _familiar(profiles: Sequence[JobProfile]) -> dict[str, tuple[float, float]]:
    medians: dict[str, list[float]] = defaultdict(list)
    for profile in profiles:
        if profile.prior.arithmetic:
            medians[profile.prior.arithmetic].append(profile.prior.median_seconds)
    return {kind: (min(seconds), max(seconds)) for kind, seconds in medians.items()}


def _choose_jobs(jobs: pd.DataFrame, now: Instant) -> pd.DataFrame:
    """The jobs to learn from: as of their submission, and some again as of a later time, which is `asked`.

    The rows are in order of submission, and indexed by their place in `jobs`.
    """
    random = np.random.default_rng(0)
    table = _weighted(jobs.reset_index(drop=True)).dropna(subset="seconds")
    first = table.assign(asked=table["submitted"])
    # A curve is not conditioned on the job's own age, so whether the job had ended by then plays no part.
    delay = SHORTEST_DELAY * (LONGEST_DELAY / SHORTEST_DELAY) ** random.random(len(table))
    later = table.assign(asked=table["submitted"] + delay)
    later = later[later["asked"] <= now]
    chosen = pd.concat([_sample(first, MOST_AT_SUBMISSION, random), _sample(later, MOST_LATER, random)])
    # A bin teaches nearly the same as its neighbours, so each example gives only its odd or its even ones.
    chosen = chosen.assign(parity=random.integers(2, size=len(chosen)))
    return chosen.sort_values("submitted", kind="stable")


def _weighted(jobs: pd.DataFrame) -> pd.DataFrame:
    """Recent jobs weigh more. A burst of a hundred is far less evidence than a hundred separate jobs."""
    submitted = to_instants(jobs["submitted"])
    burst = submitted.groupby([jobs["team"], jobs["gpus"], submitted // BURST_SECONDS], dropna=False)
    recency = 1 / (1 + (submitted.max() - submitted) / HALF_WEIGHT_AGE)
    return jobs[["id"]].assign(
        submitted=submitted,
        seconds=jobs["run_seconds"].clip(lower=1.0),
        exact=jobs["outcome"].isin(RAN_ITS_COURSE),
        weight=recency / burst.transform("size") ** BURST_DISCOUNT,
    )


def _sample(table: pd.DataFrame, most: int, random: np.random.Generator) -> pd.DataFrame:
    """Priority sampling: the heavier are likelier to stay, and then weigh more nearly alike."""
    if len(table) <= most:
        return table
    priority = table["weight"] / (1 - random.random(len(table)))
    threshold = priority.nlargest(most + 1).iloc[-1]
    kept: pd.DataFrame = table[priority > threshold]
    weight = kept["weight"].clip(lower=threshold)
    # A sample is only as much evidence as the jobs in it, however many it stands for.
    return kept.assign(weight=weight * table["weight"].mean() / weight.mean())
