"""Training: a Poisson model of endings, with the baseline's hazard as the exposure.

That is the likelihood of a piecewise proportional hazard, so a lower bound counts for just the time it ran.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OrdinalEncoder

from gpuplan.domain.survival import KNOT_SECONDS
from gpuplan.domain.units import DAY, Floats, Instant, Ints, iso
from gpuplan.forecasting.boosting import REPEATABLE, lightgbm
from gpuplan.forecasting.run_time import hazards
from gpuplan.forecasting.run_time.baseline import baseline
from gpuplan.forecasting.run_time.examples import examples
from gpuplan.forecasting.run_time.features import CATEGORICAL, COLUMNS, Codes, features, stated
from gpuplan.forecasting.run_time.ledger import RAN_ITS_COURSE, Ledger, Question, recent
from gpuplan.forecasting.run_time.model import Manifest, Parameters, RunTimeModel
from gpuplan.forecasting.run_time.profiles import Profile
from gpuplan.history.jobs import as_of

FEWEST_ENDINGS = 50
TAIL_FROM = 3 * DAY
EARLIER_BIN_WORTH = 10.0  # endings
HELD_OUT = 0.25
BLENDS = np.arange(11) / 10
# In units of log likelihood, so that a few unlucky jobs do not switch the booster off.
BENEFIT_OF_DOUBT = 3.0
BOOSTING: Parameters = {
    "objective": "poisson",
    "num_iterations": 60,
    "learning_rate": 0.15,
    "num_leaves": 16,
    "min_data_in_leaf": 100,
    "lambda_l2": 150.0,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "poisson_max_delta_step": 0.1,
    "max_delta_step": 2.0,
}


class Lives(NamedTuple):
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
    ledger, chosen = Ledger(known), examples(known)
    profiles = [ledger.profiles[row] for row in chosen.index]
    codes = _codes(profiles)
    lives = _lives(ledger, chosen, profiles, codes)
    tail = _tail(lives)
    lives = lives._replace(exposure=lives.exposure * np.exp(tail[lives.bin]))
    manifest = Manifest(
        parameters=facts | {"examples": len(chosen)} | BOOSTING,
        codes=codes,
        familiar=_familiar(profiles),
        tail=tuple(tail.tolist()),
        blend=_blend(lives),
    )
    return RunTimeModel(_boost(lives), manifest)


def _lives(ledger: Ledger, chosen: pd.DataFrame, profiles: Sequence[Profile], codes: Codes) -> Lives:
    asked = zip(chosen["id"], chosen["submitted"], profiles, chosen["asked"], strict=True)
    evidence = ledger.evidence([Question(*question) for question in asked])
    base = baseline([profile.prior for profile in profiles], evidence)
    seconds, age = chosen["seconds"].to_numpy(), (chosen["asked"] - chosen["started"]).to_numpy()
    watched = hazards.share_lived(seconds) - hazards.share_lived(age)
    exposure = hazards.by_bin(hazards.bounded(base.hazards) * watched)
    last_bin = hazards.BIN_OF_CELL[hazards.cell(seconds)]
    ended = (np.arange(hazards.BINS) == last_bin[:, None]) & chosen["exact"].to_numpy()[:, None]
    lived = exposure > 0
    (example, bins), table = lived.nonzero(), features(profiles, evidence, base, codes)
    return Lives(bins, table[lived], ended[lived], exposure[lived], chosen["weight"].to_numpy()[example])


def _tail(lives: Lives) -> Floats:
    """Calibrate the last bins on the whole cluster, since too few jobs reach them for trees to split on.

    A bin with little evidence keeps the ratio of the one before.
    """
    ended = np.bincount(lives.bin, lives.weight * lives.ended, hazards.BINS)
    expected = np.bincount(lives.bin, lives.weight * lives.exposure, hazards.BINS)
    ratios = np.ones(hazards.BINS)
    for late in np.flatnonzero(KNOT_SECONDS[hazards.BIN_STARTS] > TAIL_FROM):
        ratios[late] = (ended[late] + EARLIER_BIN_WORTH * ratios[late - 1]) / (
            expected[late] + EARLIER_BIN_WORTH
        )
    return np.log(ratios)


def _boost(lives: Lives) -> lightgbm.Booster:
    data = lightgbm.Dataset(
        lives.features,
        label=lives.ended,
        weight=lives.weight,
        init_score=np.log(lives.exposure),
        feature_name=list(COLUMNS),
        categorical_feature=list(CATEGORICAL),
    )
    return lightgbm.train(BOOSTING | REPEATABLE, data)


def _blend(lives: Lives) -> float:
    """How much of its correction helps on the latest jobs, for a booster that saw only the earlier ones."""
    parts = train_test_split(*lives, test_size=HELD_OUT, shuffle=False)
    earlier, latest = Lives(*parts[::2]), Lives(*parts[1::2])
    if not earlier.ended.any():
        return 0.0
    scores = np.outer(BLENDS, _boost(earlier).predict(latest.features, raw_score=True, num_threads=1))
    losses = (latest.exposure * np.exp(scores) - latest.ended * scores) @ latest.weight
    return float(BLENDS[np.argmin(losses + BENEFIT_OF_DOUBT * (1 - BLENDS) ** 2)])


def _codes(profiles: Sequence[Profile]) -> dict[str, dict[str, int]]:
    """The encoder's result as plain data: it is stored as JSON, and read for one job at a time."""
    values = np.array([[stated(profile, name) or "" for name in CATEGORICAL] for profile in profiles], object)
    return {
        name: {value: code for code, value in enumerate(categories) if value}
        for name, categories in zip(CATEGORICAL, OrdinalEncoder().fit(values).categories_, strict=True)
    }


def _familiar(profiles: Sequence[Profile]) -> dict[str, tuple[float, float]]:
    medians: dict[str, list[float]] = defaultdict(list)
    for profile in profiles:
        if profile.prior.arithmetic:
            medians[profile.prior.arithmetic].append(profile.prior.median_seconds)
    return {kind: (min(seconds), max(seconds)) for kind, seconds in medians.items()}
