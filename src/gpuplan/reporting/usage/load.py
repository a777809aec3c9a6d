"""Each pool's GPU-hours in each step: what there was, what jobs and services held, and what stood idle."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import DAY, HOUR, Floats
from gpuplan.history.jobs import to_instants
from gpuplan.reporting.usage.parts import Evidence
from gpuplan.reporting.usage.prices import pool_prices, pool_sizes, price_changes

LONGEST_SAMPLE = DAY


@dataclass(frozen=True, slots=True, eq=False)
class PoolLoad:
    """GPU-hours by step, and for `serving` and `above_demand` by service and step."""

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


def step_edges(evidence: Evidence) -> Floats:
    """The clock's steps, cut at the period's ends and wherever a price changed."""
    settings, start, end = evidence.settings, evidence.start, evidence.end
    steps = np.arange(settings.step_start(start), end, settings.step_seconds)
    return np.unique(np.clip([start, *steps, *price_changes(settings), end], start, end)).astype(float)


def pool_loads(evidence: Evidence, attempts: pd.DataFrame) -> list[PoolLoad]:
    settings, edges = evidence.settings, step_edges(evidence)
    sizes, loads = pool_sizes(settings), []
    spans = attempts[["start", "end", "gpus"]]
    unplaced = _hours(edges, *spans[attempts["pool"] == ""].to_numpy(float).T)
    for pool, gpus in sizes.items():
        configured = gpus * np.diff(edges) / HOUR
        jobs = _hours(edges, *spans[attempts["pool"] == pool].to_numpy(float).T)
        jobs += unplaced * gpus / sizes.total()
        services = [service for service in settings.services if service.pool == pool]
        held = np.array([_service_hours(evidence, service, edges) for service in services])
        serving, spare = held.reshape(-1, 2, len(configured)).transpose(1, 0, 2)
        # An hour that a job ran in was lent, so no service held it too.
        room, claimed = np.maximum(configured - jobs - serving.sum(axis=0), 0), spare.sum(axis=0)
        above_demand = spare * np.divide(room, claimed, out=np.ones_like(room), where=claimed > room)
        prices = pool_prices(settings, pool, edges[:-1])
        loads.append(PoolLoad(pool, services, prices, configured, jobs, serving, above_demand))
    return loads


def _service_hours(evidence: Evidence, service: ServiceSettings, edges: Floats) -> tuple[Floats, Floats]:
    """Those that its demand needed, and the rest of those that it held."""
    step, hours = evidence.settings.step_seconds, np.diff(edges) / HOUR
    demand = evidence.demand[evidence.demand["service"] == service.name].sort_values("time")
    starts = np.asarray(to_instants(demand["time"]), np.float64)
    ends = np.minimum(np.append(starts[1:], starts[-1:] + step), starts + LONGEST_SAMPLE)
    wanted = _hours(edges, starts, ends, demand["gpus"].clip(upper=service.max_gpus).to_numpy(float))
    known = _hours(edges, starts, ends, np.ones_like(starts))
    noted = evidence.holdings[evidence.holdings["service"] == service.name].sort_values("time")
    times = noted["time"].to_numpy(float)
    until = np.minimum(times + step, np.append(times[1:], np.inf))
    watched = _hours(edges, times, until, np.ones_like(times))
    held = _hours(edges, times, until, noted["gpus"].to_numpy(float))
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
