"""Who held each GPU-hour of the period, who pays for it, and how busy it was."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.model.units import DAY, HOUR, Floats
from gpuplan.reports.usage.attempts import UNATTRIBUTED, attempts_in_period, job_samples, service_hours
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, cost_of, pool_prices, pool_sizes, price_changes

CLUSTER = "(cluster)"
KEYS = ["team", "project", "kind", "use"]
AMOUNTS = ["gpu_hours", "cost", "sampled", "sampled_cost", "busy"]

LONGEST_SAMPLE = DAY


@dataclass(frozen=True, slots=True, eq=False)
class PoolLoad:
    """One pool's GPU-hours in each step: what there was, what jobs and services held, and what stood idle.

    `serving` and `above_demand` have a row for each service.
    """

    name: str
    services: list[ServiceSettings]
    prices: Floats
    configured: Floats
    jobs: Floats
    serving: Floats
    above_demand: Floats

    @property
    def allocated(self) -> Floats:
        return np.asarray(self.jobs + self.serving.sum(axis=0) + self.above_demand.sum(axis=0))

    @property
    def capacity(self) -> Floats:
        """What ran had GPUs to run on, whether or not they are still configured."""
        return np.maximum(self.configured, self.allocated)

    @property
    def idle(self) -> Floats:
        return self.capacity - self.allocated


@dataclass(frozen=True, slots=True, eq=False)
class UsageTable:
    """Every allocated GPU-hour, on exactly one of `lines`, with the attempts and pools that it came from.

    `lines` has the columns `KEYS`, `payer` and `AMOUNTS`. `sampled` counts the GPU-hours that have
    utilization samples, and `busy` is the part of those spent computing.
    """

    attempts: pd.DataFrame
    samples: pd.DataFrame
    pools: list[PoolLoad]
    lines: pd.DataFrame


def usage_table(data: ReportData) -> UsageTable:
    ran, billing = attempts_in_period(data), data.settings.billing
    samples, pools = job_samples(data, ran), _pool_loads(data, ran)
    parts = [*_job_lines(data, ran, samples), *(line for p in pools for line in _service_lines(data, p))]
    lines = pd.concat(parts, ignore_index=True).query("gpu_hours > 1e-9")
    lines = lines.assign(sampled_cost=lines["cost"] * lines["sampled"] / lines["gpu_hours"])
    lines = lines.groupby(KEYS, as_index=False)[AMOUNTS].sum()
    payers = {"above demand": billing.headroom, "lost work": billing.lost_work}
    shared = lines["use"].isin([use for use, payer in payers.items() if payer == "cluster"])
    return UsageTable(ran, samples, pools, lines.assign(payer=lines["team"].mask(shared, CLUSTER)))


def step_edges(data: ReportData) -> Floats:
    """The clock's steps, cut at the period's ends and wherever a price changed."""
    settings, start, end = data.settings, data.start, data.end
    steps = np.arange(settings.step_start(start), end, settings.step_seconds)
    return np.unique(np.clip([start, *steps, *price_changes(settings), end], start, end)).astype(float)


def _job_lines(data: ReportData, ran: pd.DataFrame, samples: pd.DataFrame) -> list[pd.DataFrame]:
    measured = samples.groupby("row")[["sampled", "busy"]].sum().reindex(ran.index, fill_value=0)
    shares = measured.div(ran["gpu_hours"], axis=0)
    lost = lost_from(data, ran).clip(ran["start"], ran["end"])
    lines = []
    for use, start, end in (("work", ran["start"], lost), ("lost work", lost, ran["end"])):
        hours = ran["gpus"] * (end - start) / HOUR
        cost = ran["gpus"] * cost_of(data.settings, ran["pool"], start, end)
        line = ran[KEYS[:3]].assign(use=use, gpu_hours=hours, cost=cost).join(shares.mul(hours, axis=0))
        lines.append(line[hours > 0])
    return lines


def lost_from(data: ReportData, ran: pd.DataFrame) -> "pd.Series[float]":
    """When the lost work of each attempt begins: a preempted one loses its `Settings.seconds_lost`."""
    settings = data.settings
    queues = [queue.name for queue in settings.queues if queue.checkpointable]
    checkpoints = ran["checkpointable"].fillna(False).astype(bool) | ran["queue"].isin(queues)
    codes, names = pd.factorize(ran["queue"].fillna(""))
    defaults = np.reshape([settings.checkpoint_defaults(name) for name in names], (-1, 2))[codes]
    stated = ran[["checkpoint_interval_seconds", "restart_seconds"]]
    lost = stated.fillna(pd.DataFrame(defaults, stated.index, stated.columns)).sum(axis=1)
    kept = (ran["run_seconds"] - lost).where(checkpoints, 0)
    return (start_instants(ran) + kept).where(ran["outcome"] == "preempted", np.inf)


def _service_lines(data: ReportData, pool: PoolLoad) -> list[pd.DataFrame]:
    lines = []
    for service, *by_step in zip(pool.services, pool.serving, pool.above_demand, strict=True):
        hours = np.sum(by_step, axis=1)
        sampled, busy = service_hours(data, service)
        share = hours / max(hours.sum(), sampled, 1e-9)
        owner = {"team": _team_of(data.settings, service), "project": service.name, "kind": "service"}
        amounts = {"gpu_hours": hours, "cost": np.array(by_step) @ np.nan_to_num(pool.prices)}
        measured = {"sampled": sampled * share, "busy": busy * share}
        lines.append(pd.DataFrame({**owner, "use": ["serving", "above demand"], **amounts, **measured}))
    return lines


def _team_of(settings: Settings, service: ServiceSettings) -> str:
    space = (service.deployment or "").partition("/")[0]
    owners = (team.name for team in settings.teams if space in (*team.namespaces, team.name))
    return service.team or next(owners, UNATTRIBUTED)


def _pool_loads(data: ReportData, attempts: pd.DataFrame) -> list[PoolLoad]:
    settings, edges = data.settings, step_edges(data)
    sizes, loads = pool_sizes(settings), []
    spans = attempts[["start", "end", "gpus"]]
    unplaced = _hours(edges, *spans[attempts["pool"] == ""].to_numpy(float).T)
    for pool, gpus in sizes.items():
        configured = gpus * np.diff(edges) / HOUR
        jobs = _hours(edges, *spans[attempts["pool"] == pool].to_numpy(float).T)
        jobs += unplaced * gpus / sum(sizes.values())
        services = [service for service in settings.services if service.pool == pool]
        held = np.array([_serving_and_spare(data, service, edges) for service in services])
        held *= gpu_shares(settings).of_pool(pool)
        serving, spare = held.reshape(-1, 2, len(configured)).transpose(1, 0, 2)
        # An hour that a job ran in was lent, so no service held it too.
        room, claimed = np.maximum(configured - jobs - serving.sum(axis=0), 0), spare.sum(axis=0)
        above_demand = spare * np.divide(room, claimed, out=np.ones_like(room), where=claimed > room)
        prices = pool_prices(settings, pool, edges[:-1])
        loads.append(PoolLoad(pool, services, prices, configured, jobs, serving, above_demand))
    return loads


def _serving_and_spare(data: ReportData, service: ServiceSettings, edges: Floats) -> tuple[Floats, Floats]:
    """The GPU-hours that a service's demand needed in each step, and the rest of those that it held."""
    step, hours = data.settings.step_seconds, np.diff(edges) / HOUR
    demand = data.demand[data.demand["service"] == service.name].sort_values("time")
    starts = np.asarray(to_instants(demand["time"]), np.float64)
    ends = np.minimum(np.append(starts[1:], starts[-1:] + step), starts + LONGEST_SAMPLE)
    wanted = _hours(edges, starts, ends, demand["gpus"].clip(upper=service.max_gpus).to_numpy(float))
    known = _hours(edges, starts, ends, np.ones_like(starts))
    recorded = data.holdings[data.holdings["service"] == service.name].sort_values("time")
    times = recorded["time"].to_numpy(float)
    until = np.minimum(times + step, np.append(times[1:], np.inf))
    watched = _hours(edges, times, until, np.ones_like(times))
    held = _hours(edges, times, until, recorded["gpus"].to_numpy(float))
    held += service.max_gpus * np.maximum(known - watched, 0)
    # With no demand on record, nothing shows that any of it was spare.
    serving = np.minimum(held, wanted + held * np.maximum(1 - known / hours, 0))
    return serving, held - serving


def _hours(edges: Floats, starts: Floats, ends: Floats, gpus: Floats) -> Floats:
    """The GPU-hours that these spans have between each two edges."""
    steps = len(edges) - 1
    times, change = np.clip(np.append(starts, ends), edges[0], edges[-1]), np.append(gpus, -gpus)
    step = np.minimum(np.searchsorted(edges, times, side="right"), steps) - 1
    held_after = np.bincount(step, change, steps).cumsum()
    not_yet = np.bincount(step, change * (times - edges[step]), steps)
    return np.asarray(np.maximum(held_after * np.diff(edges) - not_yet, 0) / HOUR)
