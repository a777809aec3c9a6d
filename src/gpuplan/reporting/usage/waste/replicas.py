"""Replicas that a service did not need even at its busiest."""

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.domain.units import DAY, HOUR
from gpuplan.reporting.usage.parts import Table, Unit
from gpuplan.reporting.usage.waste.result import Result, Unknown, counted, measured
from gpuplan.reporting.usage.waste.serving import Spans, amounts, whole_replicas

UNITS: dict[str, Unit] = {"peak_demand_gpus": "number", "most_replicas": "count", "right_replicas": "count"}


def find(spans: Spans) -> Result:
    # Less than a day may have missed the daily peak.
    known = [(s, own) for s, own in spans if own["hours"][own["wanted"].notna()].sum() > DAY / HOUR - 1e-6]
    if not known:
        return Unknown("No service has a whole day of demand in the period. Import the services' demand.")
    rows = pd.DataFrame(_right_size(service, own[own["wanted"].notna()]) for service, own in known)
    worst = rows.iloc[int(rows["gpu_hours"].argmax())]
    note = "The right size covers the period's highest demand, and the service's highest floor."
    return measured(
        Table("waste-replicas", "Over-provisioned replicas", rows, UNITS, note),
        f"The service {worst['service']} held up to {counted(worst['most_replicas'], 'replica')}, "
        f"where {worst['right_replicas']:,} would have covered its busiest moment.",
        "Keep the replicas and `max_gpus` to the right size, unless a higher peak is expected.",
    )


def _right_size(service: ServiceSettings, own: pd.DataFrame) -> dict[str, object]:
    right = whole_replicas(own[["wanted", "floor"]].to_numpy(), service).max()
    return {
        "service": service.name,
        "peak_demand_gpus": own["wanted"].max(),
        "most_replicas": int(own["held"].max() // service.replica_gpus),
        "right_replicas": int(right // service.replica_gpus),
        **amounts(own, (own["held"] - right).clip(lower=0)),
    }
