"""Replicas that held GPUs while they loaded their model."""

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import HOUR, MINUTE
from gpuplan.reporting.usage.parts import Table, Unit
from gpuplan.reporting.usage.waste.result import AMOUNTS, Measured, Result, Unknown, counted, measured
from gpuplan.reporting.usage.waste.serving import Spans, amounts

UNITS: dict[str, Unit] = {"cold_starts": "count", "from_zero": "count", "minutes_each": "number"}
NOTE = (
    "A cold start is a replica added between two steps; from zero, no other replica could answer meanwhile. "
    "Its length is the service's `warmup_minutes`, and is unknown where that is not set."
)


def find(spans: Spans) -> Result:
    rows = pd.DataFrame(_starts(service, own) for service, own in spans if own["watched"].any())
    if rows.empty:
        return Unknown("What the services held is not recorded. `gpuplan up` records it, in shadow mode too.")
    rows = rows[rows["cold_starts"] > 0]
    timed = rows[rows["minutes_each"].notna()]
    if len(rows) and timed.empty:
        count = counted(rows["cold_starts"].sum(), "cold start")
        return Unknown(f"There were {count} of unknown length. Set each service's `warmup_minutes`.")
    minutes = timed["cold_starts"] @ timed["minutes_each"] / max(timed["cold_starts"].sum(), 1)
    found = measured(
        Table("waste-cold-starts", "Cold starts", timed, UNITS, NOTE),
        f"Services had {counted(timed['cold_starts'].sum(), 'cold start')}, in which a new replica held its "
        f"GPUs for {minutes:.0f} minutes on average before it could serve.",
        "Keep images and weights on the nodes' own disks. Raise `min_gpus` where a service starts from zero.",
    )
    every = rows.sort_values("gpu_hours", ascending=False, ignore_index=True)
    return Measured(Table(found.table.name, found.table.title, every, UNITS | AMOUNTS, NOTE), found.finding)


def _starts(service: ServiceSettings, own: pd.DataFrame) -> dict[str, object]:
    held = own["noted"]
    added = held.diff().clip(lower=0).fillna(0)
    warming = amounts(own.assign(hours=service.warmup_minutes * MINUTE / HOUR), added)
    return {
        "service": service.name,
        "cold_starts": int(np.ceil(added / service.replica_gpus).sum()),
        "from_zero": int(np.ceil(added[held.shift() == 0] / service.replica_gpus).sum()),
        "minutes_each": service.warmup_minutes or np.nan,
        **(warming if service.warmup_minutes else dict.fromkeys(warming, np.nan)),
    }
