"""Who held each GPU-hour of the period, who pays for it, and how busy it was.

Capacity is every GPU in today's configuration, for the whole period, maintenance included. Where gpuplan was
not watching, a service is taken to have held its `max_gpus` if its demand is on record, and otherwise those
GPUs are unknown. Busy hours are never extrapolated beyond the samples.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import start_instants, to_instants
from gpuplan.model.units import DAY, HOUR, Floats
from gpuplan.reports.usage.allocations import allocations
from gpuplan.reports.usage.attempts import (
    UNATTRIBUTED,
    attempts_in_period,
    is_checkpointable,
    job_samples,
    service_samples,
)
from gpuplan.reports.usage.coverage import covered, watched
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import (
    ReportData,
    cost_of,
    is_within,
    pool_prices,
    pool_sizes,
    price_changes,
)

CLUSTER = "(cluster)"
KEYS = ["team", "project", "kind", "use"]
AMOUNTS = ["gpu_hours", "cost", "sampled", "sampled_cost", "busy"]

LONGEST_SAMPLE = DAY
# Fewer hours than this would be shown as 0.0.
LEAST_HOURS = 0.05


@dataclass(frozen=True, slots=True, eq=False)
class PoolLoad:
    """One pool's GPU-hours in each step: what there was, what jobs and services held, and what stood idle.

    `serving` and `above_demand` have a row for each service. Its jobs are on record in the spans `covered`.
    `unrecorded` is what jobs or services with no record may have held.
    """

    name: str
    services: list[ServiceSettings]
    prices: Floats
    configured: Floats
    jobs: Floats
    serving: Floats
    above_demand: Floats
    covered: pd.DataFrame
    unrecorded: Floats

    @property
    def allocated(self) -> Floats:
        return np.asarray(self.jobs + self.serving.sum(axis=0) + self.above_demand.sum(axis=0))

    @property
    def capacity(self) -> Floats:
        """What ran had GPUs to run on, whether or not they are still configured."""
        return np.maximum(self.configured, self.allocated)

    @property
    def unallocated(self) -> Floats:
        return self.capacity - self.allocated

    @property
    def unknown(self) -> Floats:
        return np.clip(self.unrecorded.round(9), 0, self.unallocated)

    @property
    def idle(self) -> Floats:
        return self.unallocated - self.unknown


@dataclass(frozen=True, slots=True, eq=False)
class UsageTable:
    """Every allocated GPU-hour, on exactly one of `lines`, with all that it was worked out from.

    `lines` has the columns `KEYS`, `payer` and `AMOUNTS`. `sampled` counts the GPU-hours that have
    utilization samples, and `busy` is the part of those spent computing.
    """

    attempts: pd.DataFrame
    allocations: pd.DataFrame
    samples: pd.DataFrame
    pools: list[PoolLoad]
    lines: pd.DataFrame

    @property
    def capacity(self) -> float:
        return float(sum(pool.capacity.sum() for pool in self.pools))

    @property
    def unknown(self) -> float:
        """The GPU-hours of which nothing says whether they were held or idle."""
        return float(sum(pool.unknown.sum() for pool in self.pools))


def usage_table(data: ReportData) -> UsageTable:
    held, billing = allocations(data), data.settings.billing
    ran, pools = attempts_in_period(data, held), _pool_loads(data, held)
    samples = job_samples(data, ran)
    parts = _job_lines(data, ran, held, samples) + [line for p in pools for line in _service_lines(data, p)]
    lines = pd.concat(parts, ignore_index=True).query("gpu_hours > 1e-9")
    lines = lines.assign(sampled_cost=lines["cost"] * lines["sampled"] / lines["gpu_hours"])
    lines = lines.groupby(KEYS, as_index=False)[AMOUNTS].sum()
    payers = {"above demand": billing.headroom, "lost work": billing.lost_work}
    shared = lines["use"].isin([use for use, payer in payers.items() if payer == "cluster"])
    return UsageTable(ran, held, samples, pools, lines.assign(payer=lines["team"].mask(shared, CLUSTER)))


def step_edges(data: ReportData) -> Floats:
    """The clock's steps, cut at the period's ends and wherever a price changed."""
    settings, start, end = data.settings, data.start, data.end
    steps = np.arange(settings.step_start(start), end, settings.step_seconds)
    return np.unique(np.clip([start, *steps, *price_changes(settings), end], start, end)).astype(float)


def _job_lines(
    data: ReportData, ran: pd.DataFrame, held: pd.DataFrame, samples: pd.DataFrame
) -> list[pd.DataFrame]:
    measured = samples.groupby("row")[["sampled", "busy"]].sum().reindex(ran.index, fill_value=0)
    shares = measured.div(ran["gpu_hours"], axis=0)
    held = held.join(ran[KEYS[:3]].join(shares).assign(lost=lost_from(data, ran))).reset_index(drop=True)
    lost, lines = held["lost"].clip(held["start"], held["end"]), []
    for use, start, end in (("work", held["start"], lost), ("lost work", lost, held["end"])):
        hours = held["gpus"] * (end - start) / HOUR
        cost = held["gpus"] * cost_of(data.settings, held["pool"], start, end)
        line = held[KEYS[:3]].assign(use=use, gpu_hours=hours, cost=cost)
        lines.append(line.join(held[shares.columns].mul(hours, axis=0))[hours > 0])
    return lines


def lost_from(data: ReportData, ran: pd.DataFrame) -> "pd.Series[float]":
    """When the lost work of each attempt begins: a preempted one loses its `Settings.seconds_lost`."""
    settings = data.settings
    codes, names = pd.factorize(ran["queue"].fillna(""))
    defaults = np.reshape([settings.checkpoint_defaults(name) for name in names], (-1, 2))[codes]
    stated = ran[["checkpoint_interval_seconds", "restart_seconds"]]
    lost = stated.fillna(pd.DataFrame(defaults, stated.index, stated.columns)).sum(axis=1)
    kept = (ran["run_seconds"] - lost).where(is_checkpointable(settings, ran), 0)
    is_stopped = (ran["outcome"] == "preempted") & ~ran["ended_by_resize"].fillna(False).astype(bool)
    return (start_instants(ran) + kept).where(is_stopped, np.inf)


def _service_lines(data: ReportData, pool: PoolLoad) -> list[pd.DataFrame]:
    lines = []
    for service, *by_step in zip(pool.services, pool.serving, pool.above_demand, strict=True):
        hours = np.sum(by_step, axis=1)
        sampled, busy = service_samples(data, service)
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


def _pool_loads(data: ReportData, held: pd.DataFrame) -> list[PoolLoad]:
    settings, edges = data.settings, step_edges(data)
    sizes, hours, loads = pool_sizes(settings), np.diff(edges) / HOUR, []
    on_record, unwatched = covered(data), hours - _hours_within(edges, watched(data))
    for pool, gpus in sizes.items():
        configured, share = gpus * hours, gpu_shares(settings).of_pool(pool)
        own = held[held["pool"].isin([pool, ""])]
        weights = np.where(own["pool"] == "", gpus / sum(sizes.values()), 1)
        jobs, beside_unknown = _job_hours(edges, own.assign(gpus=own["gpus"] * weights), on_record[pool])
        services = [service for service in settings.services if service.pool == pool]
        by_service = (
            np.array([_service_hours(data, service, edges, unwatched) for service in services]) * share
        )
        serving, spare, unseen = by_service.reshape(-1, 3, len(hours)).transpose(1, 0, 2)
        # An hour that a job ran in was lent, so no service held it too.
        room, claimed = np.maximum(configured - jobs - serving.sum(axis=0), 0), spare.sum(axis=0)
        above_demand = spare * np.divide(room, claimed, out=np.ones_like(room), where=claimed > room)
        known = _hours_within(edges, on_record[pool]) / hours
        unrecorded = (configured - (serving + above_demand).sum(axis=0)) * (1 - known) - beside_unknown
        unrecorded = np.maximum(unrecorded, 0) + unseen.sum(axis=0) * known
        prices = pool_prices(settings, pool, edges[:-1])
        loads.append(
            PoolLoad(
                pool, services, prices, configured, jobs, serving, above_demand, on_record[pool], unrecorded
            )
        )
    return loads


def _job_hours(edges: Floats, held: pd.DataFrame, on_record: pd.DataFrame) -> tuple[Floats, Floats]:
    """The GPU-hours of these allocations in each step, and the part of those outside the spans on record."""
    fine = np.unique(np.append(edges, on_record.to_numpy()).clip(edges[0], edges[-1]))
    hours, firsts = (
        _hours(fine, *held[["start", "end", "gpus"]].to_numpy(float).T),
        np.searchsorted(fine, edges[:-1]),
    )
    return np.add.reduceat(hours, firsts), np.add.reduceat(hours * ~is_within(on_record, fine[:-1]), firsts)


def _service_hours(
    data: ReportData, service: ServiceSettings, edges: Floats, unwatched: Floats
) -> tuple[Floats, Floats, Floats]:
    """A service's GPU-hours in each step: for its demand, beyond that, and at its peak while unrecorded."""
    step, hours = data.settings.step_seconds, np.diff(edges) / HOUR
    demand = data.demand[data.demand["service"] == service.name].sort_values("time")
    starts = np.asarray(to_instants(demand["time"]), np.float64)
    ends = np.minimum(np.append(starts[1:], starts[-1:] + step), starts + LONGEST_SAMPLE)
    wanted = _hours(edges, starts, ends, demand["gpus"].clip(upper=service.max_gpus).to_numpy(float))
    known = _hours(edges, starts, ends, np.ones_like(starts))
    recorded = data.holdings[data.holdings["service"] == service.name].sort_values("time")
    times = recorded["time"].to_numpy(float)
    until = np.minimum(times + step, np.append(times[1:], np.inf))
    seen = _hours(edges, times, until, np.ones_like(times))
    held = _hours(edges, times, until, recorded["gpus"].to_numpy(float))
    held += service.max_gpus * np.maximum(known - seen, 0)
    # With no demand on record, nothing shows that any of it was spare.
    serving = np.minimum(held, wanted + held * np.maximum(1 - known / hours, 0))
    return serving, held - serving, service.max_gpus * np.minimum(hours - np.maximum(known, seen), unwatched)


def _hours_within(edges: Floats, spans: pd.DataFrame) -> Floats:
    return _hours(edges, spans["since"].to_numpy(), spans["until"].to_numpy(), np.ones(len(spans)))


def _hours(edges: Floats, starts: Floats, ends: Floats, gpus: Floats) -> Floats:
    """The GPU-hours that these spans have between each two edges."""
    steps = len(edges) - 1
    times, change = np.clip(np.append(starts, ends), edges[0], edges[-1]), np.append(gpus, -gpus)
    step = np.minimum(np.searchsorted(edges, times, side="right"), steps) - 1
    held_after = np.bincount(step, change, steps).cumsum()
    not_yet = np.bincount(step, change * (times - edges[step]), steps)
    return np.asarray(np.maximum(held_after * np.diff(edges) - not_yet, 0) / HOUR)
