"""The numbers that describe each attempt's samples. All but `busy` leave out its idle start."""

import numpy as np
import pandas as pd

from gpuplan.domain.units import HOUR, MINUTE

RUN = ["job", "attempt"]
IDLE = 0.05
WAITING = 0.6


def signs_of(samples: pd.DataFrame) -> pd.DataFrame:
    """A row for each attempt, from `samples.by_job`'s rows that have `busy`."""
    run = samples.groupby(RUN).ngroup()
    samples = samples.assign(
        run=run,
        device=samples.assign(run=run).groupby(["run", "node", "gpu", "mig"]).ngroup(),
        busy_seconds=samples["busy"] * samples["seconds"],
        since=samples["instant"] - samples["seconds"],
    )
    signs = samples.groupby("run").agg(
        job=("job", "first"),
        attempt=("attempt", "first"),
        started=("started", "first"),
        first=("since", "min"),
        last=("instant", "max"),
        seconds=("seconds", "sum"),
        interval=("seconds", "median"),
        busy_seconds=("busy_seconds", "sum"),
        busy=("busy", "mean"),
        step_seconds=("step_seconds", "mean"),
    )
    began = samples[samples["busy"] > 2 * IDLE].groupby("run")["since"].min().reindex(signs.index)
    working = samples[samples["instant"] > samples["run"].map(began.fillna(-np.inf))]
    seen_from_start = ~(signs["first"] - signs["started"] > 5 * MINUTE)
    signs = signs.assign(
        busy=(signs["busy_seconds"] / signs["seconds"]).fillna(signs["busy"]),
        gpu_hours=signs["seconds"] / HOUR,
        lead=(began - signs["first"]).where(seen_from_start),
        span=signs["last"] - signs["first"],
    )
    return signs.join(_levels(working)).join(_rhythm(working))


def _levels(working: pd.DataFrame) -> pd.DataFrame:
    runs = working.groupby("run")
    gpus = working.groupby(["run", "device"])["busy"].agg(["mean", "std", "size"]).groupby("run")
    measured = working[working["tensor"].notna()].groupby("run")
    return pd.DataFrame(
        {
            "working": runs["busy"].mean(),
            "samples": gpus["size"].median(),
            "wobble": gpus["std"].mean(),
            "most": gpus["mean"].max(),
            "least": gpus["mean"].min(),
            "tensor": measured["tensor"].mean(),
            "cpu": working[working["busy"] < WAITING].groupby("run")["cpu"].mean(),
        }
    )


def _rhythm(working: pd.DataFrame) -> pd.DataFrame:
    """Of each attempt's first GPU. A burst begins when it climbs past half of its peak."""
    one = working[working["device"] == working.groupby("run")["device"].transform("min")]
    busy = one.groupby("run")["busy"]
    peak = busy.quantile(0.98)
    on = one["busy"] > one["run"].map(peak) / 2
    bursts = one[on & ~on.groupby(one["run"]).shift(fill_value=True)]
    cycles = bursts.groupby("run")["instant"].diff().groupby(bursts["run"])
    return pd.DataFrame(
        {
            "peak": peak,
            "trough": busy.quantile(0.1),
            "duty": on.groupby(one["run"]).mean(),
            "bursts": cycles.size(),
            "cycle": cycles.mean(),
            "irregularity": cycles.std() / cycles.mean(),
        }
    )
