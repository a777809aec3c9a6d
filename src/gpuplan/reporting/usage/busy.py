"""How many allocated GPU-hours have utilization samples, and how many of those were busy."""

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import HOUR
from gpuplan.history.jobs import start_instants, to_instants
from gpuplan.reporting.usage.parts import Evidence
from gpuplan.reporting.usage.samples import by_job

RUN = ["job", "attempt", "started"]


def job_samples(evidence: Evidence, attempts: pd.DataFrame) -> pd.DataFrame:
    """`sampled` and `busy` GPU-hours for each `row` of `attempts` and `node`. None exceeds what it held."""
    samples = by_job(evidence)[[*RUN, "node", "instant", "seconds", "busy"]].dropna(subset="busy")
    runs = attempts[["attempt", "start", "end", "gpu_hours"]].assign(
        job=attempts["id"], started=start_instants(attempts), row=attempts.index
    )
    own = samples.merge(runs[runs["job"].isin(samples["job"].unique())], on=RUN)
    first, last = (
        t.clip(own["start"], own["end"]) for t in (own["instant"] - own["seconds"], own["instant"])
    )
    hours = (last - first) / HOUR
    hours *= (own["gpu_hours"] / hours.groupby(own["row"]).transform("sum")).clip(upper=1)
    measured = own[["row", "node"]].assign(sampled=hours, busy=hours * own["busy"].clip(upper=1))
    return measured.groupby(["row", "node"]).sum().reset_index()


def service_hours(evidence: Evidence, service: ServiceSettings) -> tuple[float, float]:
    """The sampled and the busy GPU-hours of its pods."""
    samples = evidence.utilization
    space, _, name = (service.deployment or service.name).rpartition("/")
    pods = [pod for pod in samples["pod"].unique() if name in (pod.rsplit("-", 2)[0], pod.rsplit("-", 1)[0])]
    own = samples[samples["pod"].isin(pods)].dropna(subset="busy").sort_values("time")
    own = own[own["namespace"] == space] if space else own
    last = to_instants(own["time"])
    gaps = last.groupby([own[key] for key in ("pod", "node", "gpu", "mig")]).diff()
    first = last - gaps.where(gaps <= HOUR).fillna(0)
    hours = (last.clip(evidence.start, evidence.end) - first.clip(evidence.start, evidence.end)) / HOUR
    return float(hours.sum()), float(np.dot(hours, own["busy"].clip(upper=1)))
