"""Recurring jobs whose latest runs are worse than their own past."""

import pandas as pd

LATEST_RUNS, FEWEST_EARLIER_RUNS = 3, 4
LEAST_CHANGE = 0.15
# In median absolute deviations of the earlier runs. That is three standard deviations of a normal spread.
LEAST_DEVIATIONS = 4.5
FAMILY = ["team", "user", "name"]
# Which way is worse.
MEASURES = {"busy": -1, "step_seconds": 1}


def families(jobs: pd.DataFrame) -> pd.DataFrame:
    """The named jobs. Runs of one family share a team, a user, and a name but for a number at its end."""
    named = jobs.reindex(columns=["id", "attempt", "submitted", "gpus", "outcome", *FAMILY])
    named = named.dropna(subset="name")
    labels = named[FAMILY].astype("str").fillna("")
    labels["name"] = labels["name"].str.replace(r"[-_. 0-9]+$", "", regex=True)
    return named.assign(**{column: labels[column] for column in FAMILY})


def worsened(jobs: pd.DataFrame, means: pd.DataFrame) -> pd.DataFrame:
    """`means` has each `job`'s `busy` and `step_seconds`. A row for each family and size that is worse."""
    runs = families(jobs[jobs["id"].isin(means["job"]) & (jobs["outcome"] == "completed")])
    runs = runs.sort_values("submitted").drop_duplicates("id", keep="last")
    runs = runs.join(means.set_index("job")[list(MEASURES)], on="id")
    key = [*FAMILY, "gpus"]
    is_latest = runs.groupby(key).cumcount(ascending=False) < LATEST_RUNS
    latest, earlier = runs[is_latest], runs[~is_latest]
    found = latest.groupby(key).agg(latest_job=("id", "last")).assign(worse=False)
    for measure, direction in MEASURES.items():
        past, recent = earlier.groupby(key)[measure], latest.groupby(key)[measure]
        deviations = earlier.assign(off=(earlier[measure] - past.transform("median")).abs())
        usual = past.median().where(past.count() >= FEWEST_EARLIER_RUNS).reindex(found.index)
        spread = deviations.groupby(key)["off"].median().reindex(found.index)
        now = recent.median().where(recent.count() == LATEST_RUNS)
        change = direction * (now - usual)
        found["worse"] |= (change > LEAST_CHANGE * usual) & (change > LEAST_DEVIATIONS * spread)
        found[f"{measure}_before"], found[f"{measure}_now"] = usual, now
    return found[found.pop("worse")].reset_index()
