"""Jobs that held idle GPUs before their work began."""

from gpuplan.domain.units import HOUR, MINUTE
from gpuplan.reporting.usage.parts import Table
from gpuplan.reporting.usage.waste.owners import Sampled
from gpuplan.reporting.usage.waste.result import IMPORT_SAMPLES, Result, Unknown, counted, measured, totals

SHORTEST_MINUTES = 5


def find(sampled: Sampled) -> Result:
    owners = sampled.owners
    readings = sampled.readings_of(owners["seen_from_start"] & ~owners["notebook"])
    if readings.empty:
        return Unknown(f"No job has samples from its start. {IMPORT_SAMPLES}")
    # A job that never worked has no start-up to shorten, and is left to triage.
    first_work = readings["time"].mask(readings["idle"]).groupby(readings["owner"]).transform("min")
    before = readings[readings["time"] < first_work]
    hours = before["gpus"] * before["seconds"] / HOUR
    before = before.assign(
        idle_minutes=before["seconds"] / MINUTE, gpu_hours=hours, cost=hours * before["price"]
    )
    gaps = totals(before, ["owner"], ["idle_minutes", "gpu_hours", "cost"])
    rows = sampled.describe(gaps[gaps["idle_minutes"] > SHORTEST_MINUTES], "job")
    note = f"Jobs whose GPUs all stood idle for over {SHORTEST_MINUTES} minutes before the first work."
    return measured(
        Table("waste-startup", "Start-up gaps", rows, {"idle_minutes": "number"}, note),
        f"{counted(len(rows), 'job')} held idle GPUs before work began, "
        f"typically for {rows['idle_minutes'].median():.0f} minutes.",
        "Pull images, and fetch data and weights, before the job is given its GPUs.",
    )
