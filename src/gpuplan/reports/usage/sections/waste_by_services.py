"""Waste that inference services cause: GPUs held above demand, surplus replicas and cold starts."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.units import DAY, HOUR, MINUTE, Floats
from gpuplan.model.wording import counted, listed
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, is_within, price_of, sample_ends
from gpuplan.reports.usage.sections import ReportTable, Unit
from gpuplan.reports.usage.sections.waste_measures import (
    AMOUNTS,
    IMPORT_DEMAND,
    MeasuredWaste,
    UnknownWaste,
    WasteResult,
    measured,
)
from gpuplan.reports.usage.usage_table import UsageTable, step_edges

ServiceSpans = list[tuple[ServiceSettings, pd.DataFrame]]

RESERVATION_UNITS: dict[str, Unit] = dict.fromkeys(
    ["held_gpu_hours", "wanted_gpu_hours", "headroom_gpu_hours"], "hours"
)
RESERVATION_NOTE = (
    "The last two columns are the waste: what was held, less what was wanted and the headroom. "
    "Headroom is held on purpose, and is not waste: GPUs up to the forecast's floor or `min_gpus`, and the "
    "rest of a replica that is partly needed. Only times with recorded demand count. Where gpuplan was not "
    "watching, a service is taken to have held its `max_gpus`, less any that jobs ran on."
)

REPLICA_UNITS: dict[str, Unit] = {
    "peak_demand_gpus": "number",
    "most_replicas": "count",
    "right_replicas": "count",
}

COLD_START_UNITS: dict[str, Unit] = {"cold_starts": "count", "from_zero": "count", "minutes_each": "number"}
COLD_START_NOTE = (
    "A cold start is a replica added between two steps; from zero, no other replica could answer meanwhile. "
    "Its length is the service's `warmup_minutes`, and is unknown where that is not set."
)


def service_spans(data: ReportData, usage: UsageTable) -> ServiceSpans:
    """What each service held and wanted, in spans of time over which neither changes.

    `wanted` is NaN where demand was not recorded. `floor` is what the service held on purpose.

    `recorded` is the holding on record, if any. `held` leaves out what jobs ran on, as the bill does.
    """
    edges, found = step_edges(data), []
    for pool in usage.pools:
        # A GPU that a job ran on was no service's, so only this many can have been held.
        rooms = (pool.serving + pool.above_demand + pool.unallocated) / np.diff(edges) * HOUR
        rooms /= gpu_shares(data.settings).of_pool(pool.name)
        for service, room in zip(pool.services, rooms.round(6), strict=True):
            own = _spans(data, service)
            most = room[np.searchsorted(edges, own["start"], side="right") - 1]
            recorded = own["held"].where(own["watched"])
            found.append((service, own.assign(recorded=recorded, held=np.minimum(own["held"], most))))
    return found


def over_reservation(data: ReportData, spans: ServiceSpans) -> WasteResult:
    """The GPUs that a service held beyond both its demand and its headroom. It needs demand on record.

    Headroom is held on purpose, up to the forecast's floor or `min_gpus`, and up to the next whole replica. A
    service that holds 8 GPUs, with a floor of 5 and a demand of 2, has 3 of headroom and wastes 3.
    """
    rows = pd.DataFrame(_split(service, own) for service, own in _with_demand(spans))
    if rows.empty:
        return UnknownWaste(IMPORT_DEMAND)
    share = rows["gpu_hours"].sum() / (rows["held_gpu_hours"].sum() or 1)
    what = f"Inference services did not need {share:.0%} of the GPU-hours that they held, even as headroom."
    if not all(own["watched"].all() for _, own in _with_demand(spans)):
        what += " This assumes that they held their maximum wherever there is no record."
    wasteful = set(rows["service"][rows["gpu_hours"] > 0])
    scaled = [s.name for s, _ in spans if s.name in wasteful and _is_scaled(data, s)]
    others = [s.name for s, _ in spans if s.name in wasteful and s.name not in scaled]
    remedies = []
    if others:
        remedies.append(
            f"Scale {listed(others) if scaled else 'them'} with demand, and lend the rest to jobs. "
            "`gpuplan replay` shows the gain and the risk."
        )
    if scaled:
        unscaled = (_split(s, own[~own["applied"]])["gpu_hours"] for s, own in _with_demand(spans))
        if percent := int(100 * sum(unscaled) / rows["gpu_hours"].sum() + 1e-6):
            what += f" Of this waste, {percent}% is from times when gpuplan did not scale them."
        remedies.append(
            f"gpuplan already scales {listed(scaled)}, and frees a GPU only for a job that waits. If jobs do "
            "wait, mark them `checkpointable`. If none do, `gpuplan size` shows whether fewer nodes would do."
        )
    title = "Reservation above demand"
    table = ReportTable("waste-reservation", title, rows, RESERVATION_UNITS, RESERVATION_NOTE)
    return measured(table, what, " ".join(remedies))


def headroom(spans: ServiceSpans) -> ReportTable | None:
    rows = pd.DataFrame(
        {
            "service": service.name,
            **_amounts(own, _needed(service, own) - own[["held", "wanted"]].min(axis=1)),
        }
        for service, own in _with_demand(spans)
    )
    title = "Headroom held on purpose (not waste)"
    note = "GPUs that stood ready for a rise in demand. A lower `served` or `min_gpus` holds less."
    return None if rows.empty else ReportTable("waste-headroom", title, rows, AMOUNTS, note)


def surplus_replicas(spans: ServiceSpans) -> WasteResult:
    """The replicas that a service did not need even at its busiest. It needs a day of demand on record."""
    # Less than a day may have missed the daily peak.
    known = [(s, own) for s, own in spans if own["hours"][own["wanted"].notna()].sum() > DAY / HOUR - 1e-6]
    if not known:
        return UnknownWaste(
            "No service has a whole day of demand in the period. Import the services' demand."
        )
    rows = pd.DataFrame(_right_size(service, own[own["wanted"].notna()]) for service, own in known)
    worst = rows.iloc[int(rows["gpu_hours"].argmax())]
    note = "The right size covers the period's highest demand, and the service's highest floor."
    return measured(
        ReportTable("waste-replicas", "Over-provisioned replicas", rows, REPLICA_UNITS, note),
        f"The service {worst['service']} held up to {counted(worst['most_replicas'], 'replica')}, "
        f"where {worst['right_replicas']:,} would have covered its busiest moment.",
        "Keep the replicas and `max_gpus` to the right size, unless a higher peak is expected.",
    )


def cold_starts(spans: ServiceSpans) -> WasteResult:
    """Each replica added between two steps, for the service's `warmup_minutes`. `gpuplan up` records them."""
    rows = pd.DataFrame(_starts(service, own) for service, own in spans if own["watched"].any())
    if rows.empty:
        return UnknownWaste(
            "What the services held is not recorded. `gpuplan up` records it, in shadow mode too."
        )
    rows = rows[rows["cold_starts"] > 0]
    timed = rows[rows["minutes_each"].notna()]
    if len(rows) and timed.empty:
        count = counted(rows["cold_starts"].sum(), "cold start")
        return UnknownWaste(f"There were {count} of unknown length. Set each service's `warmup_minutes`.")
    minutes = timed["cold_starts"] @ timed["minutes_each"] / max(timed["cold_starts"].sum(), 1)
    found = measured(
        ReportTable("waste-cold-starts", "Cold starts", timed, COLD_START_UNITS, COLD_START_NOTE),
        f"Services had {counted(timed['cold_starts'].sum(), 'cold start')}, in which a new replica held its "
        f"GPUs for {minutes:.0f} minutes on average before it could serve.",
        "Keep images and weights on the nodes' own disks. Raise `min_gpus` where a service starts from zero.",
    )
    every = rows.sort_values("gpu_hours", ascending=False, ignore_index=True)
    return MeasuredWaste(replace(found.table, rows=every), found.finding)


def _is_scaled(data: ReportData, service: ServiceSettings) -> bool:
    """Whether gpuplan scales it now, or did in the period."""
    loan = data.loans.get(service.name)
    return service.apply or bool(loan and loan.applied) or len(data.spans(service.name)) > 0


def _whole_replicas(gpus: Floats, service: ServiceSettings) -> Floats:
    return np.ceil(gpus / service.replica_gpus - 1e-9) * service.replica_gpus


def _amounts(rows: pd.DataFrame, gpus: "pd.Series[float]") -> dict[str, float]:
    """The GPU-hours and cost of so many GPUs in each span."""
    hours = gpus * rows["hours"] * rows["gpu_share"]
    cost = (hours * rows["price"])[hours > 0].sum(skipna=False)
    return {"gpu_hours": float(hours.sum()), "cost": float(cost)}


def _spans(data: ReportData, service: ServiceSettings) -> pd.DataFrame:
    settings = data.settings
    demand = data.demand[data.demand["service"] == service.name].sort_values("time")
    times = np.asarray(to_instants(demand["time"]), np.float64)
    ends = sample_ends(times, settings.step_seconds)
    steps = np.arange(settings.step_start(data.start), data.end, settings.step_seconds)
    edges = np.unique(np.concatenate([steps, times, ends, [data.end]]).clip(data.start, data.end))
    starts = edges[:-1]
    latest = np.searchsorted(times, starts, side="right") - 1
    wanted = np.append(demand["gpus"].to_numpy(float), np.nan)[latest]
    holdings = data.holdings[data.holdings["service"] == service.name]
    held = holdings.set_index("time")[["gpus", "floor"]].astype(float)
    held = held.reindex(starts - starts % settings.step_seconds).reset_index(drop=True)
    return pd.DataFrame(
        {
            "start": starts,
            "hours": np.diff(edges) / HOUR,
            "gpu_share": gpu_shares(settings).of_pool(service.pool),
            "wanted": np.where(starts < np.append(ends, 0)[latest], wanted, np.nan),
            "watched": held["gpus"].notna(),
            "applied": is_within(data.spans(service.name), starts),
            "held": held["gpus"].fillna(service.max_gpus),
            "floor": held["floor"].fillna(0).clip(lower=service.min_gpus),
            "price": price_of(settings, pd.Series(service.pool, index=held.index), pd.Series(starts)),
        }
    )


def _with_demand(spans: ServiceSpans) -> ServiceSpans:
    return [(service, own[own["wanted"].notna()]) for service, own in spans if own["wanted"].notna().any()]


def _needed(service: ServiceSettings, own: pd.DataFrame) -> "pd.Series[float]":
    called_for = np.maximum(_whole_replicas(own["wanted"].to_numpy(), service), own["floor"])
    return own["held"].clip(upper=pd.Series(called_for, index=own.index))


def _split(service: ServiceSettings, own: pd.DataFrame) -> dict[str, Any]:
    used, needed = own[["held", "wanted"]].min(axis=1), _needed(service, own)
    hours = own["hours"] * own["gpu_share"]
    return {
        "service": service.name,
        "held_gpu_hours": own["held"] @ hours,
        "wanted_gpu_hours": used @ hours,
        "headroom_gpu_hours": (needed - used) @ hours,
        **_amounts(own, own["held"] - needed),
    }


def _right_size(service: ServiceSettings, own: pd.DataFrame) -> dict[str, object]:
    right = _whole_replicas(own[["wanted", "floor"]].to_numpy(), service).max()
    return {
        "service": service.name,
        "peak_demand_gpus": own["wanted"].max(),
        "most_replicas": int(own["held"].max() // service.replica_gpus),
        "right_replicas": int(right // service.replica_gpus),
        **_amounts(own, (own["held"] - right).clip(lower=0)),
    }


def _starts(service: ServiceSettings, own: pd.DataFrame) -> dict[str, object]:
    held = own["recorded"]
    added = held.diff().clip(lower=0).fillna(0)
    warming = _amounts(own.assign(hours=service.warmup_minutes * MINUTE / HOUR), added)
    return {
        "service": service.name,
        "cold_starts": int(np.ceil(added / service.replica_gpus).sum()),
        "from_zero": int(np.ceil(added[held.shift() == 0] / service.replica_gpus).sum()),
        "minutes_each": service.warmup_minutes or np.nan,
        **(warming if service.warmup_minutes else dict.fromkeys(warming, np.nan)),
    }
