"""What each service held and wanted, in spans of time over which neither changes."""

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import HOUR, Floats
from gpuplan.forecasting.demand.series import SHORTEST_GAP
from gpuplan.history.jobs import to_instants
from gpuplan.reporting.usage.load import pool_loads, step_edges
from gpuplan.reporting.usage.parts import Evidence
from gpuplan.reporting.usage.prices import price_of

Spans = list[tuple[ServiceSettings, pd.DataFrame]]


def spans(evidence: Evidence, attempts: pd.DataFrame) -> Spans:
    """`wanted` is NaN where demand was not recorded. `floor` is what the service held on purpose.

    `noted` is the holding on record, if any. `held` leaves out what jobs ran on, as the bill does.
    """
    edges, found = step_edges(evidence), []
    for pool in pool_loads(evidence, attempts):
        # A GPU that a job ran on was no service's, so only this many can have been held.
        rooms = (pool.serving + pool.above_demand + pool.idle) / np.diff(edges) * HOUR
        for service, room in zip(pool.services, rooms.round(6), strict=True):
            own = _spans(evidence, service)
            most = room[np.searchsorted(edges, own["start"], side="right") - 1]
            noted = own["held"].where(own["watched"])
            found.append((service, own.assign(noted=noted, held=np.minimum(own["held"], most))))
    return found


def whole_replicas(gpus: Floats, service: ServiceSettings) -> Floats:
    return np.ceil(gpus / service.replica_gpus - 1e-9) * service.replica_gpus


def amounts(rows: pd.DataFrame, gpus: "pd.Series[float]") -> dict[str, float]:
    """The GPU-hours and cost of so many GPUs in each span."""
    hours = gpus * rows["hours"]
    cost = (hours * rows["price"])[hours > 0].sum(skipna=False)
    return {"gpu_hours": float(hours.sum()), "cost": float(cost)}


def _spans(evidence: Evidence, service: ServiceSettings) -> pd.DataFrame:
    settings = evidence.settings
    demand = evidence.demand[evidence.demand["service"] == service.name].sort_values("time")
    times = np.asarray(to_instants(demand["time"]), np.float64)
    ends = _ends(times, settings.step_seconds)
    steps = np.arange(settings.step_start(evidence.start), evidence.end, settings.step_seconds)
    edges = np.unique(np.concatenate([steps, times, ends, [evidence.end]]).clip(evidence.start, evidence.end))
    starts = edges[:-1]
    latest = np.searchsorted(times, starts, side="right") - 1
    wanted = np.append(demand["gpus"].to_numpy(float), np.nan)[latest]
    holdings = evidence.holdings[evidence.holdings["service"] == service.name]
    held = holdings.set_index("time")[["gpus", "floor"]].astype(float)
    held = held.reindex(starts - starts % settings.step_seconds).reset_index(drop=True)
    return pd.DataFrame(
        {
            "start": starts,
            "hours": np.diff(edges) / HOUR,
            "wanted": np.where(starts < np.append(ends, 0)[latest], wanted, np.nan),
            "watched": held["gpus"].notna(),
            "held": held["gpus"].fillna(service.max_gpus),
            "floor": held["floor"].fillna(0).clip(lower=service.min_gpus),
            "price": price_of(settings, pd.Series(service.pool, index=held.index), pd.Series(starts)),
        }
    )


def _ends(times: Floats, step_seconds: float) -> Floats:
    """A sample holds until the next, unless the silence is far longer than is usual."""
    intervals = np.diff(times)
    if not len(intervals):
        return times + step_seconds
    usual = np.quantile(intervals, 0.5, method="lower")
    longest = max(SHORTEST_GAP, 3 * float(np.quantile(intervals, 0.9, method="lower")))
    return times + np.append(np.where(intervals > longest, usual, intervals), usual)
