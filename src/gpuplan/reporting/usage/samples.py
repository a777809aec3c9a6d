"""Which job each utilization sample belongs to, and how long it stands for."""

import numpy as np
import pandas as pd

from gpuplan.domain.units import HOUR, MINUTE
from gpuplan.history.jobs import start_instants, to_instants
from gpuplan.history.utilization import with_owners
from gpuplan.reporting.usage.parts import Evidence

# A mean is stamped with its end, which may come this long after its job's.
LATE = 5 * MINUTE


def by_job(evidence: Evidence) -> pd.DataFrame:
    """The samples that have a `job`, in time order, with these columns added.

    `instant` is `time` in seconds, and `seconds` how long the sample stands for. `attempt` and `started` (in
    seconds) are its attempt's; for a job that the job table lacks, they are 0 and NaN.
    """
    jobs = evidence.jobs
    samples = with_owners(evidence.utilization, jobs["id"])
    samples = samples[samples["job"] != ""]
    samples = samples.assign(instant=to_instants(samples["time"])).sort_values("instant", kind="stable")
    jobs = jobs[jobs["id"].isin(samples["job"].unique())]
    started = start_instants(jobs)
    runs = pd.DataFrame({"job": jobs["id"], "attempt": jobs["attempt"], "started": started})
    runs = runs.assign(ended=(started + jobs["run_seconds"]).mask(jobs["outcome"] == "running"))
    runs = runs.dropna(subset="started").sort_values("started").astype({"job": samples["job"].dtype})
    samples = pd.merge_asof(samples, runs, left_on="instant", right_on="started", by="job")
    early = samples["started"].isna() & samples["job"].isin(runs["job"])
    samples = samples[~early & ~(samples["instant"] > samples["ended"] + LATE)].drop(columns="ended")
    samples = samples.assign(attempt=samples["attempt"].fillna(0).astype("int64")).reset_index(drop=True)
    return samples.assign(seconds=_seconds(samples))


def _seconds(samples: pd.DataFrame) -> "pd.Series[float]":
    """The time since the GPU's last sample. After a hole, it is that of a neighbour."""
    gpu = samples.groupby(["job", "attempt", "node", "gpu", "mig"]).ngroup()
    gap = samples["instant"].groupby(gpu).diff().fillna(samples["instant"] - samples["started"])
    usual = pd.concat([gap.groupby(gpu).shift(side) for side in (1, -1)], axis=1).max(axis=1)
    return gap.mask(gap.isna() | (gap > 3 * usual), usual).fillna(np.float64(0)).clip(upper=HOUR)
