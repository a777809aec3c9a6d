"""Work that held a whole GPU, where a slice of one would have done."""

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import HOUR
from gpuplan.reporting.usage.parts import Table, Unit
from gpuplan.reporting.usage.waste.mig import Slice, slices
from gpuplan.reporting.usage.waste.owners import Sampled
from gpuplan.reporting.usage.waste.result import IMPORT_SAMPLES, Result, Unknown, counted, measured

MARGIN = 1.2
FEWEST_SAMPLES = 6
UNITS: dict[str, Unit] = {"peak_memory_gb": "number", "right_memory_gb": "number", "peak_busy": "share"}
NOTE = (
    "A MIG slice is a fixed part of one GPU. The slice named has a fifth more memory than the work's peak, "
    "and the cores for its busiest sample. GPU-hours and cost are the part of the GPU that it would free."
)


def find(sampled: Sampled, settings: Settings) -> Result:
    used = _use(sampled)
    if used.empty:
        return Unknown(f"No work on one whole GPU has samples of its memory. {IMPORT_SAMPLES}")
    offered = {pool.name: slices(pool) for pool in settings.cluster_pools()}
    fitted = [_fit(own, offered[str(pool)]) for pool, own in used.groupby("pool") if offered.get(str(pool))]
    if not fitted:
        return Unknown(
            "No sampled GPU is of a type known to have MIG slices (A30, A100, H100, H200 or B200). "
            "If yours is, set its pool's `gpu_type`."
        )
    rows = sampled.describe(
        pd.concat(fitted)[["owner", *UNITS, "mig_slice", "gpu_hours", "cost"]], "workload"
    )
    commonest = next(iter(rows["mig_slice"].mode()), "")
    return measured(
        Table("waste-memory", "Over-provisioned memory", rows, UNITS, NOTE),
        f"{counted(len(rows), 'workload')} held a whole GPU, but used only a part of its memory and time.",
        f"Split some GPUs into MIG slices, such as {commonest}, and try this work on them.",
    )


def _use(sampled: Sampled) -> pd.DataFrame:
    """Slices cannot be joined, so work on several GPUs is left out, as is work that never began."""
    readings = sampled.readings_of((sampled.owners["gpus"] == 1) & ~sampled.owners["sliced"])
    hours = readings["seconds"] / HOUR
    groups = readings.assign(gpu_hours=hours, cost=hours * readings["price"]).groupby("owner")
    used = groups.agg(
        peak_memory_gb=("memory_gb", "max"),
        peak_busy=("busy", "max"),
        samples=("memory_gb", "count"),
        idle=("idle", "all"),
    ).join([groups[["gpu_hours", "cost"]].sum(skipna=False), sampled.owners[["pool"]]])
    used = used[(used["samples"] >= FEWEST_SAMPLES) & used["idle"].eq(False)]
    return used.assign(right_memory_gb=used["peak_memory_gb"] * MARGIN).rename_axis("owner").reset_index()


def _fit(used: pd.DataFrame, offered: tuple[Slice, ...]) -> pd.DataFrame:
    parts = []
    for part in offered:
        fits = (used["right_memory_gb"] <= part.memory_gb) & (used["peak_busy"] <= part.compute)
        own, used, freed = used[fits], used[~fits], 1 - 1 / part.per_gpu
        parts.append(
            own.assign(mig_slice=part.name, gpu_hours=own["gpu_hours"] * freed, cost=own["cost"] * freed)
        )
    return pd.concat(parts)
