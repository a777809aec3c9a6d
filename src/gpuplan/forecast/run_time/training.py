"""Training the run-time model: a Poisson model of endings, with the baseline's hazard as the exposure.

That is the likelihood of a piecewise proportional hazard, so a lower bound counts for just the time it ran.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OrdinalEncoder

from gpuplan.forecast.boosting import REPEATABLE, lightgbm
from gpuplan.forecast.run_time import baseline
from gpuplan.forecast.run_time.baseline import baseline_hazards
from gpuplan.forecast.run_time.features import CATEGORICAL, COLUMNS, Codes, features, stated
from gpuplan.forecast.run_time.history_index import (
    RAN_ITS_COURSE,
    JobHistoryIndex,
    JobProfile,
    PeerQuery,
    recent,
)
from gpuplan.forecast.run_time.model import Manifest, Parameters, RunTimeModel
from gpuplan.ingest.jobs import as_of, start_instants, to_instants
from gpuplan.model.forecasts import KNOT_SECONDS
from gpuplan.model.units import DAY, MINUTE, WEEK, Floats, Instant, Ints, iso

FEWEST_ENDINGS = 50
TAIL_FROM = 3 * DAY
EARLIER_BIN_WORTH = 10.0  # endings
HELD_OUT = 0.25
BLENDS = np.arange(11) / 10
# In units of log likelihood, so that a few unlucky jobs do not switch the booster off.
BENEFIT_OF_DOUBT = 3.0
BOOSTING: Parameters = {
    "objective": "poisson",
    "num_iterations": 30,
    "learning_rate": 0.3,
    "num_leaves": 16,
    "min_data_in_leaf": 100,
    "lambda_l2": 150.0,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "bin_construct_sample_cnt": 3000,
    "poisson_max_delta_step": 0.1,
    "max_delta_step": 2.0,
}

# These caps hold the cost of a fit steady, however long the history is.
MOST_AT_SUBMISSION = 6000
MOST_LATER = 3000
SHORTEST_DELAY, LONGEST_DELAY = 2 * MINUTE, 4 * DAY
HALF_WEIGHT_AGE = 2 * WEEK
BURST_SECONDS = 30 * MINUTE
BURST_DISCOUNT = 0.75
SLIGHT_EXPOSURE = 0.2  # expected endings
# The arrays of this many examples fit in the processor's cache.
AT_ONCE = 400


class SurvivalRows(NamedTuple):
    """A row for each example and each bin that it was seen to run in, in order of submission."""

    bin: Ints
    features: NDArray[np.float32]
    ended: NDArray[np.bool_]
    exposure: Floats
    weight: Floats


def train(jobs: pd.DataFrame, now: Instant) -> RunTimeModel:
    """Learn from the job table as it stood at `now`. Any amount of history will do, even none."""
    known = recent(as_of(jobs, now))
    endings = int(known["outcome"].isin(RAN_ITS_COURSE).sum())
    facts: Parameters = {"as_of": iso(now), "jobs": len(known), "endings": endings}
    if endings < FEWEST_ENDINGS:
        return RunTimeModel(manifest=Manifest(parameters=facts))
    index, chosen = JobHistoryIndex(known), _examples(known)
    profiles = [index.profiles[row] for row in chosen.index]
    codes = _codes(set(profiles))
    parts = [slice(first, first + AT_ONCE) for first in range(0, len(chosen), AT_ONCE)]
    rows = [_lives(index, chosen.iloc[part], profiles[part], codes) for part in parts]
    lives = SurvivalRows._make(map(np.concatenate, zip(*rows, strict=True)))
    tail = _tail(lives)
    lives = _thinned(lives._replace(exposure=lives.exposure * np.exp(tail[lives.bin])))
    data = _dataset(lives)
    manifest = Manifest(
        parameters=facts | {"examples": len(chosen)} | BOOSTING,
        codes=codes,
        familiar=_familiar(profiles),
        tail=tuple(tail.tolist()),
        blend=_blend(lives, data),
    )
    return RunTimeModel(_boost(data), manifest)


def _lives(
    index: JobHistoryIndex, chosen: pd.DataFrame, profiles: Sequence[JobProfile], codes: Codes
) -> SurvivalRows:
    asked = zip(chosen["id"].tolist(), chosen["submitted"], profiles, chosen["asked"], strict=True)
    evidence = index.evidence([PeerQuery(*query) for query in asked])
    base = baseline_hazards([profile.prior for profile in profiles], evidence)
    seconds, age = chosen["seconds"].to_numpy(), (chosen["asked"] - chosen["started"]).to_numpy()
    watched = baseline.share_lived(seconds) - baseline.share_lived(age)
    exposure = baseline.by_bin(baseline.bounded(base.hazards) * watched)
    last_bin = baseline.BIN_OF_CELL[baseline.cell(seconds)]
    ended = (np.arange(baseline.BINS) == last_bin[:, None]) & chosen["exact"].to_numpy()[:, None]
    lived = exposure > 0
    (example, bins), table = lived.nonzero(), features(profiles, evidence, base, codes)
    weight = chosen["weight"].to_numpy()[example]
    return SurvivalRows(bins, table[lived], ended[lived], exposure[lived], weight)


def _tail(lives: SurvivalRows) -> Floats:
    """Calibrate the last bins on the whole cluster, since too few jobs reach them for trees to split on.

    A bin with little evidence keeps the ratio of the one before.
    """
    ended = np.bincount(lives.bin, lives.weight * lives.ended, baseline.BINS)
    expected = np.bincount(lives.bin, lives.weight * lives.exposure, baseline.BINS)
    ratios = np.ones(baseline.BINS)
    for late in np.flatnonzero(KNOT_SECONDS[baseline.BIN_STARTS] > TAIL_FROM):
        borrowed = EARLIER_BIN_WORTH * ratios[late - 1]
        ratios[late] = (ended[late] + borrowed) / (expected[late] + EARLIER_BIN_WORTH)
    return np.log(ratios)


def _thinned(lives: SurvivalRows) -> SurvivalRows:
    """A sample of the rows where no ending was likely and none came, weighted to stand for all of them."""
    chance = np.where(lives.ended, 1.0, np.minimum(lives.exposure / SLIGHT_EXPOSURE, 1.0))
    kept = np.random.default_rng(0).random(len(chance)) < chance
    return SurvivalRows._make(part[kept] for part in lives._replace(weight=lives.weight / chance))


def _dataset(lives: SurvivalRows) -> lightgbm.Dataset:
    return lightgbm.Dataset(
        lives.features,
        label=lives.ended,
        weight=lives.weight,
        init_score=np.log(lives.exposure),
        feature_name=list(COLUMNS),
        categorical_feature=list(CATEGORICAL),
        params=BOOSTING | REPEATABLE,
    )


def _boost(data: lightgbm.Dataset) -> lightgbm.Booster:
    return lightgbm.train(BOOSTING | REPEATABLE, data)


def _blend(lives: SurvivalRows, data: lightgbm.Dataset) -> float:
    """How much of its correction helps on the latest jobs, for a booster that saw only the earlier ones."""
    earlier, later = train_test_split(np.arange(len(lives.bin)), test_size=HELD_OUT, shuffle=False)
    if not lives.ended[earlier].any():
        return 0.0
    booster, latest = _boost(data.subset(earlier.tolist())), SurvivalRows._make(part[later] for part in lives)
    scores = np.outer(BLENDS, booster.predict(latest.features, raw_score=True, num_threads=1))
    losses = (latest.exposure * np.exp(scores) - latest.ended * scores) @ latest.weight
    return float(BLENDS[np.argmin(losses + BENEFIT_OF_DOUBT * (1 - BLENDS) ** 2)])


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


def _examples(jobs: pd.DataFrame) -> pd.DataFrame:
    """Jobs as of their submission, and some again as of a later time, which is `asked`.

    The rows are in order of submission, and indexed by their place in `jobs`.
    """
    random = np.random.default_rng(0)
    table = _weighted(jobs.reset_index(drop=True)).dropna(subset="seconds")
    first = table.assign(asked=table["submitted"])
    # The delay owes nothing to the outcome, so learning only from the time after it biases nothing.
    delay = SHORTEST_DELAY * (LONGEST_DELAY / SHORTEST_DELAY) ** random.random(len(table))
    later = table.assign(asked=table["submitted"] + delay)
    later = later[later["asked"] < later["started"] + later["seconds"]]
    chosen = pd.concat([_sample(first, MOST_AT_SUBMISSION, random), _sample(later, MOST_LATER, random)])
    return chosen.sort_values("submitted", kind="stable")


def _weighted(jobs: pd.DataFrame) -> pd.DataFrame:
    """Recent jobs weigh more. A burst of a hundred is far less evidence than a hundred separate jobs."""
    submitted = to_instants(jobs["submitted"])
    burst = submitted.groupby([jobs["team"], jobs["gpus"], submitted // BURST_SECONDS], dropna=False)
    recency = 1 / (1 + (submitted.max() - submitted) / HALF_WEIGHT_AGE)
    return jobs[["id"]].assign(
        submitted=submitted,
        started=start_instants(jobs),
        seconds=jobs["run_seconds"].clip(lower=1.0),
        exact=jobs["outcome"].isin(RAN_ITS_COURSE),
        weight=recency / burst.transform("size") ** BURST_DISCOUNT,
    )


def _sample(table: pd.DataFrame, most: int, random: np.random.Generator) -> pd.DataFrame:
    """Priority sampling: the heavier are likelier to stay, and the weights still add up to those of all."""
    if len(table) <= most:
        return table
    priority = table["weight"] / (1 - random.random(len(table)))
    threshold = priority.nlargest(most + 1).iloc[-1]
    kept: pd.DataFrame = table[priority > threshold]
    return kept.assign(weight=kept["weight"].clip(lower=threshold))
