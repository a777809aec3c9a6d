"""Every allocated GPU-hour on exactly one line, with who held it, who pays, and how busy it was."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.domain.units import HOUR, MINUTE
from gpuplan.history.jobs import start_instants
from gpuplan.reporting.usage.busy import job_samples, service_hours
from gpuplan.reporting.usage.hours import UNATTRIBUTED, attempts
from gpuplan.reporting.usage.load import PoolLoad, pool_loads
from gpuplan.reporting.usage.parts import Evidence
from gpuplan.reporting.usage.prices import cost_of

CLUSTER = "(cluster)"
KEYS = ["team", "project", "kind", "use"]
AMOUNTS = ["gpu_hours", "cost", "sampled", "sampled_cost", "busy"]


@dataclass(frozen=True, slots=True, eq=False)
class Ledger:
    """`lines` has `KEYS`, `payer` and `AMOUNTS`. `sampled` GPU-hours have samples, and `busy` is of those."""

    attempts: pd.DataFrame
    samples: pd.DataFrame
    pools: list[PoolLoad]
    lines: pd.DataFrame


def ledger_of(evidence: Evidence) -> Ledger:
    ran, billing = attempts(evidence), evidence.settings.billing
    samples, pools = job_samples(evidence, ran), pool_loads(evidence, ran)
    parts = [*_job_lines(evidence, ran, samples), *(line for p in pools for line in _services(evidence, p))]
    lines = pd.concat(parts, ignore_index=True).query("gpu_hours > 1e-9")
    lines = lines.assign(sampled_cost=lines["cost"] * lines["sampled"] / lines["gpu_hours"])
    lines = lines.groupby(KEYS, as_index=False)[AMOUNTS].sum()
    payers = {"above demand": billing.headroom, "lost work": billing.lost_work}
    shared = lines["use"].isin([use for use, payer in payers.items() if payer == "cluster"])
    return Ledger(ran, samples, pools, lines.assign(payer=lines["team"].mask(shared, CLUSTER)))


def _job_lines(evidence: Evidence, ran: pd.DataFrame, samples: pd.DataFrame) -> list[pd.DataFrame]:
    measured = samples.groupby("row")[["sampled", "busy"]].sum().reindex(ran.index, fill_value=0)
    shares = measured.div(ran["gpu_hours"], axis=0)
    lost_from = _lost_from(evidence, ran).clip(ran["start"], ran["end"])
    lines = []
    for use, start, end in (("work", ran["start"], lost_from), ("lost work", lost_from, ran["end"])):
        hours = ran["gpus"] * (end - start) / HOUR
        cost = ran["gpus"] * cost_of(evidence.settings, ran["pool"], start, end)
        line = ran[KEYS[:3]].assign(use=use, gpu_hours=hours, cost=cost).join(shares.mul(hours, axis=0))
        lines.append(line[hours > 0])
    return lines


def _lost_from(evidence: Evidence, ran: pd.DataFrame) -> "pd.Series[float]":
    """A preempted attempt loses all that it did since its last checkpoint."""
    settings = evidence.settings
    queues = [queue.name for queue in settings.queues if queue.checkpointable]
    checkpoints = ran["checkpointable"].fillna(False).astype(bool) | ran["queue"].isin(queues)
    kept = (ran["run_seconds"] - settings.planning.lost_work_minutes * MINUTE).where(checkpoints, 0)
    return (start_instants(ran) + kept).where(ran["outcome"] == "preempted", np.inf)


def _services(evidence: Evidence, pool: PoolLoad) -> list[pd.DataFrame]:
    lines = []
    for service, *by_step in zip(pool.services, pool.serving, pool.above_demand, strict=True):
        hours = np.sum(by_step, axis=1)
        sampled, busy = service_hours(evidence, service)
        share = hours / max(hours.sum(), sampled, 1e-9)
        owner = {"team": _team_of(evidence.settings, service), "project": service.name, "kind": "service"}
        amounts = {"gpu_hours": hours, "cost": np.array(by_step) @ np.nan_to_num(pool.prices)}
        measured = {"sampled": sampled * share, "busy": busy * share}
        lines.append(pd.DataFrame({**owner, "use": ["serving", "above demand"], **amounts, **measured}))
    return lines


def _team_of(settings: Settings, service: ServiceSettings) -> str:
    space = (service.deployment or "").partition("/")[0]
    owners = (team.name for team in settings.teams if space in (*team.namespaces, team.name))
    return service.team or next(owners, UNATTRIBUTED)
