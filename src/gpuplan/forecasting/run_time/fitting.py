"""Training: a Poisson model of endings, with the baseline's hazard as the exposure.

That is the likelihood of a piecewise proportional hazard, so a lower bound counts for exactly the time it ran.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.preprocessing import OrdinalEncoder

from gpuplan.domain.units import DAY, MINUTE, WEEK, Instant, iso
from gpuplan.forecasting.boosting import REPEATABLE, lightgbm
from gpuplan.forecasting.run_time.baseline import baseline
from gpuplan.forecasting.run_time.features import CATEGORICAL, COLUMNS, Codes, features, stated
from gpuplan.forecasting.run_time.hazards import (
    BIN_OF_CELL,
    BINS,
    LEAST_HAZARD,
    by_bin,
    position,
    share_lived,
)
from gpuplan.forecasting.run_time.ledger import RAN_ITS_COURSE, Ledger, Question, recent
from gpuplan.forecasting.run_time.model import Manifest, RunTimeModel
from gpuplan.forecasting.run_time.profiles import Profile
from gpuplan.history.jobs import as_of, start_instants, to_instants

FEWEST_ENDINGS = 50
MOST_AT_SUBMISSION = 6000
MOST_LATER = 3000
HALF_LIFE = 2 * WEEK
LATER_BY = (2 * MINUTE, 4 * DAY)
BURST = 0.5
BOOSTING: dict[str, int | float | str] = {
    "objective": "poisson",
    "num_iterations": 60,
    "learning_rate": 0.1,
    "num_leaves": 16,
    "min_data_in_leaf": 100,
    "lambda_l2": 30.0,
    "feature_fraction": 0.7,
    "max_bin": 63,
    "poisson_max_delta_step": 0.1,
    "max_delta_step": 2.0,
}


def train(jobs: pd.DataFrame, now: Instant) -> RunTimeModel:
    """Learn from the job table as it stood at `now`. Any amount of history will do, even none."""
    known = recent(as_of(jobs, now))
    endings = int(known["outcome"].isin(RAN_ITS_COURSE).sum())
    facts: dict[str, int | float | str] = {"as_of": iso(now), "jobs": len(known), "endings": endings}
    if endings < FEWEST_ENDINGS:
        return RunTimeModel(manifest=Manifest(parameters=facts))
    ledger, examples = Ledger(known), _examples(known, now)
    profiles = [ledger.profiles[row] for row in examples.index]
    codes = _codes(profiles)
    booster = lightgbm.train(BOOSTING | REPEATABLE, _dataset(ledger, examples, profiles, codes))
    booster.free_dataset()
    parameters = facts | {"examples": len(examples)} | BOOSTING
    return RunTimeModel(booster, Manifest(parameters=parameters, codes=codes, familiar=_familiar(profiles)))


def _examples(jobs: pd.DataFrame, now: Instant) -> pd.DataFrame:
    """Jobs as of their submission, and some again as of a later time, indexed by their place in `jobs`."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": jobs["id"],
            "submitted": to_instants(jobs["submitted"]),
            "started": start_instants(jobs),
            "seconds": jobs["run_seconds"],
            "exact": jobs["outcome"].isin(RAN_ITS_COURSE),
        }
    ).reset_index(drop=True)
    burst = table.groupby(
        [jobs["team"].to_numpy(), jobs["gpus"].to_numpy(), table["submitted"] // 1800], dropna=False
    )["id"].transform("size")
    table["weight"] = burst**-BURST / (1 + (table["submitted"].max() - table["submitted"]) / HALF_LIFE)
    table = table[table["seconds"].notna()].assign(seconds=table["seconds"].clip(lower=1.0))
    # The delay owes nothing to the outcome, so asking only about jobs that had not ended biases nothing.
    delay = np.exp(random.uniform(*np.log(LATER_BY), len(table)))
    later = table.assign(asked=table["submitted"] + delay)
    later = later[later["asked"] < later["started"] + later["seconds"]]
    first = table.assign(asked=table["submitted"])
    return pd.concat([_sample(first, MOST_AT_SUBMISSION, random), _sample(later, MOST_LATER, random)])


def _sample(examples: pd.DataFrame, most: int, random: np.random.Generator) -> pd.DataFrame:
    """Priority sampling: about `most` examples, whose weights still add up as those of all."""
    if len(examples) <= most:
        return examples
    priority = examples["weight"] / (1 - random.random(len(examples)))
    threshold = priority.nlargest(most + 1).iloc[-1]
    return examples.assign(weight=examples["weight"].clip(lower=threshold))[priority > threshold]


def _dataset(
    ledger: Ledger, examples: pd.DataFrame, profiles: Sequence[Profile], codes: Codes
) -> lightgbm.Dataset:
    asked = zip(examples["id"], examples["submitted"], profiles, examples["asked"], strict=True)
    evidence = ledger.evidence([Question(*question) for question in asked])
    base = baseline([profile.prior for profile in profiles], evidence)
    seconds, age = examples["seconds"].to_numpy(), (examples["asked"] - examples["started"]).to_numpy()
    exposure = by_bin(np.maximum(base.hazards, LEAST_HAZARD) * (share_lived(seconds) - share_lived(age)))
    last_bin = BIN_OF_CELL[np.ceil(position(seconds)).astype(np.int64)]
    ended = (np.arange(BINS) == last_bin[:, None]) & examples["exact"].to_numpy()[:, None]
    lived = exposure > 0
    return lightgbm.Dataset(
        features(profiles, evidence, base, codes)[lived],
        label=ended[lived],
        weight=examples["weight"].to_numpy().repeat(lived.sum(axis=1)),
        init_score=np.log(exposure[lived]),
        feature_name=list(COLUMNS),
        categorical_feature=list(CATEGORICAL),
    )


def _codes(profiles: Sequence[Profile]) -> dict[str, dict[str, int]]:
    """The encoder's result as plain data: it is stored as JSON, and read for one job at a time."""
    values = np.array([[stated(profile, name) or "" for name in CATEGORICAL] for profile in profiles], object)
    return {
        name: {value: code for code, value in enumerate(categories) if value}
        for name, categories in zip(CATEGORICAL, OrdinalEncoder().fit(values).categories_, strict=True)
    }


def _familiar(profiles: Sequence[Profile]) -> dict[str, tuple[float, float]]:
    medians = defaultdict(list)
    for profile in profiles:
        if profile.prior.arithmetic:
            medians[profile.prior.arithmetic].append(profile.prior.median_seconds)
    return {kind: (min(seconds), max(seconds)) for kind, seconds in medians.items()}
