"""Choosing what to learn from: which jobs, as of when, and with what weight."""

import numpy as np
import pandas as pd

from gpuplan.domain.units import DAY, MINUTE, WEEK
from gpuplan.forecasting.run_time.ledger import RAN_ITS_COURSE
from gpuplan.history.jobs import start_instants, to_instants

# These caps hold the cost of a fit steady, however long the history is.
MOST_AT_SUBMISSION = 6000
MOST_LATER = 3000
SHORTEST_DELAY, LONGEST_DELAY = 2 * MINUTE, 4 * DAY
HALF_WEIGHT_AGE = 2 * WEEK
BURST_SECONDS = 30 * MINUTE
BURST_DISCOUNT = 0.75


def examples(jobs: pd.DataFrame) -> pd.DataFrame:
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
