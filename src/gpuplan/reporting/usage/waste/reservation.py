"""GPUs that a service held beyond both its demand and its headroom."""

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.reporting.usage.parts import Table, Unit
from gpuplan.reporting.usage.waste.result import IMPORT_DEMAND, Result, Unknown, measured
from gpuplan.reporting.usage.waste.serving import Spans, amounts, whole_replicas

UNITS: dict[str, Unit] = dict.fromkeys(["held_gpu_hours", "wanted_gpu_hours", "headroom_gpu_hours"], "hours")
NOTE = (
    "The last two columns are the waste: what was held, less what was wanted and the headroom. "
    "Headroom is held on purpose, and is not waste: GPUs up to the forecast's floor or `min_gpus`, and the "
    "rest of a replica that is partly needed. Only times with recorded demand count. Where gpuplan was not "
    "watching, a service is taken to have held its `max_gpus`, less any that jobs ran on."
)


def find(spans: Spans) -> Result:
    rows = pd.DataFrame(_split(service, own) for service, own in _with_demand(spans))
    if rows.empty:
        return Unknown(IMPORT_DEMAND)
    share = rows["gpu_hours"].sum() / (rows["held_gpu_hours"].sum() or 1)
    what = f"Inference services did not need {share:.0%} of the GPU-hours that they held, even as headroom."
    if not all(own["watched"].all() for _, own in _with_demand(spans)):
        what += " This assumes that they held their maximum wherever there is no record."
    return measured(
        Table("waste-reservation", "Reservation above demand", rows, UNITS, NOTE),
        what,
        "Scale them with demand, and lend the rest to jobs. `gpuplan replay` shows the gain and the risk.",
    )


def headroom(spans: Spans) -> Table | None:
    rows = pd.DataFrame(
        {"service": service.name, **amounts(own, _needed(service, own) - own[["held", "wanted"]].min(axis=1))}
        for service, own in _with_demand(spans)
    )
    title = "Headroom held on purpose (not waste)"
    note = "GPUs that stood ready for a rise in demand. A lower `served` or `min_gpus` holds less."
    units: dict[str, Unit] = {"gpu_hours": "hours", "cost": "money"}
    return None if rows.empty else Table("waste-headroom", title, rows, units, note)


def _with_demand(spans: Spans) -> Spans:
    return [(service, own[own["wanted"].notna()]) for service, own in spans if own["wanted"].notna().any()]


def _needed(service: ServiceSettings, own: pd.DataFrame) -> "pd.Series[float]":
    called_for = np.maximum(whole_replicas(own["wanted"].to_numpy(), service), own["floor"])
    return own["held"].clip(upper=pd.Series(called_for, index=own.index))


def _split(service: ServiceSettings, own: pd.DataFrame) -> dict[str, object]:
    used, needed = own[["held", "wanted"]].min(axis=1), _needed(service, own)
    return {
        "service": service.name,
        "held_gpu_hours": own["held"] @ own["hours"],
        "wanted_gpu_hours": used @ own["hours"],
        "headroom_gpu_hours": (needed - used) @ own["hours"],
        **amounts(own, own["held"] - needed),
    }
