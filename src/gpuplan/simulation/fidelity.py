"""How near a replay's waits are to those that the history records."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from gpuplan.ingest.jobs import ready_instants, to_instants
from gpuplan.model.units import HOUR
from gpuplan.simulation.case import Case
from gpuplan.simulation.metrics import Trace, job_outcomes

# The baselines that a site may really have run.
SITE_BASELINES = ("fifo", "first-fit", "backfill")
LEAST_SHARE_STARTED = 0.9


@dataclass(frozen=True, slots=True)
class Fidelity:
    """How far to trust a replay: the real mean wait, and that of the nearest simulated baseline."""

    real_mean_wait_hours: float
    baseline: str
    error_hours: float
    simulated_mean_wait_hours: float


def has_real_waits(case: Case) -> bool:
    """The real waits are compared if 90% of the jobs have a start time, and no failure is injected."""
    return not case.outages and bool(case.judged["started"].notna().mean() >= LEAST_SHARE_STARTED)


def paired_waits(case: Case, trace: Trace) -> pd.DataFrame:
    """By id, the `real` and the `simulated` wait in hours of each job whose real start is known.

    Both count the time behind a limit or an earlier job of a chain, and both stop at the period's end.
    """
    jobs = case.judged.set_index("id")
    real = (to_instants(jobs["started"]).clip(upper=case.end) - ready_instants(jobs)).clip(lower=0) / HOUR
    return pd.DataFrame({"real": real}).join(_simulated(trace)).dropna()


def fidelity(case: Case, traces: Mapping[str, Trace]) -> Fidelity | None:
    """Compare the real waits with those of the `SITE_BASELINES` among `traces`, if both are there."""
    found = []
    for name in SITE_BASELINES if has_real_waits(case) else ():
        if name in traces:
            real, simulated = map(float, paired_waits(case, traces[name]).mean())
            found.append(Fidelity(real, name, abs(simulated - real), simulated))
    return min(found, key=lambda each: each.error_hours, default=None)


def _simulated(trace: Trace) -> "pd.Series[float]":
    return job_outcomes(trace).set_index("id")["wait_hours"].rename("simulated")
