"""Waste that placement causes: fragmented nodes, and whole GPUs where a MIG slice would do."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpuplan.config.cluster import PoolSettings
from gpuplan.config.settings import Settings
from gpuplan.model.units import HOUR, MINUTE, Floats
from gpuplan.model.wording import counted
from gpuplan.reports.usage.gpu_shares import gpu_shares
from gpuplan.reports.usage.inputs import ReportData, is_within, pool_prices
from gpuplan.reports.usage.sections import ReportTable, Unit
from gpuplan.reports.usage.sections.waste_by_services import ServiceSpans
from gpuplan.reports.usage.sections.waste_measures import (
    IMPORT_SAMPLES,
    UnknownWaste,
    WasteResult,
    WorkloadSamples,
    measured,
)
from gpuplan.reports.usage.usage_table import UsageTable

MOST_MOMENTS = 2000
FRAGMENTATION_UNITS: dict[str, Unit] = {
    "gpus_per_node": "count",
    "mean_nodes_with_jobs": "number",
    "mean_nodes_to_empty": "number",
    "most_nodes_to_empty": "count",
}
PACK = "Place small jobs on the fullest node that fits, so that whole nodes stay free for large ones."
ALREADY_PACKED = (
    "gpuplan already packs the jobs that it starts. Gaps come from jobs that end at different times, and "
    "from jobs that it does not start: send those through a queue that it applies."
)
FRAGMENTATION_NOTE = (
    "Counts GPUs only: CPUs, memory or the network may keep jobs apart. Services, and jobs whose nodes are "
    "not known, are taken to fill the gaps first. An empty node saves money only if it is used or given up."
)

MARGIN = 1.2
FEWEST_SAMPLES = 6
MEMORY_UNITS: dict[str, Unit] = {
    "peak_memory_gb": "number",
    "right_memory_gb": "number",
    "peak_busy": "share",
}
MEMORY_NOTE = (
    "A MIG slice is a fixed part of one GPU. The slice named has a fifth more memory than the work's peak, "
    "and the cores for its busiest sample. GPU-hours and cost are the part of the GPU that it would free."
)


class MigSlice(NamedTuple):
    """A part into which NVIDIA's Multi-Instance GPU (MIG) can cut a GPU.

    A GPU holds `per_gpu` of them, and each has the share `compute` of its cores.
    """

    name: str
    memory_gb: float
    compute: float
    per_gpu: int


def fragmentation(data: ReportData, usage: UsageTable, spans: ServiceSpans) -> WasteResult:
    """The GPUs of nodes that would have been empty, had the jobs been packed together. It needs `ran_on`.

    Nodes of one pool and size are compared every five minutes, or at 2,000 moments of a longer period.
    """
    whole = [(node.name, node.pool, node.gpus) for node in gpu_shares(data.settings).whole_nodes]
    nodes = pd.DataFrame(whole, columns=["name", "pool", "gpus"]).set_index("name")
    held, covered = (
        usage.allocations.reset_index(drop=True),
        {pool.name: pool.covered for pool in usage.pools},
    )
    pieces = _pieces(held).join(nodes.rename(columns={"gpus": "size"}), on="node", how="inner")
    if pieces.empty:
        return UnknownWaste(
            "No job names a configured node of whole GPUs. Import jobs with `ran_on`, or `sacct`'s NodeList."
        )
    seconds = data.end - data.start
    count = min(int(np.ceil(seconds / (5 * MINUTE))), MOST_MOMENTS)
    moments = data.start + (np.arange(count) + 0.5) * seconds / count
    unplaced = held.loc[~held.index.isin(pieces.index), ["start", "end", "gpus", "pool"]]
    records = []
    for _, own in pieces.groupby(["pool", "size"]):
        pool, size = own["pool"].iloc[0], int(own["size"].iloc[0])
        used, spare = _nodes(own, size, _others(pool, unplaced, spans, moments), moments)
        spare *= is_within(covered[pool], moments)  # Jobs that are not on record may have filled the gaps.
        hours = spare * size * seconds / count / HOUR
        cost = (hours * pool_prices(data.settings, pool, moments)).sum()
        records.append((pool, size, used.mean(), spare.mean(), int(spare.max()), hours.sum(), cost))
    rows = pd.DataFrame(records, columns=["pool", *FRAGMENTATION_UNITS, "gpu_hours", "cost"])
    return measured(
        ReportTable(
            "waste-fragmentation",
            "Fragmentation, and nodes that could be emptied",
            rows,
            FRAGMENTATION_UNITS,
            FRAGMENTATION_NOTE,
        ),
        "Jobs were spread over more nodes than they needed. Packed together, they would have left "
        f"up to {counted(rows['most_nodes_to_empty'].max(), 'more node')} of a pool empty at a time.",
        ALREADY_PACKED if _places_jobs(data) else PACK,
    )


def underused_gpus(sampled: WorkloadSamples, settings: Settings) -> WasteResult:
    """The part of a GPU that a MIG slice would have freed. It needs memory samples, and the pool's
    `gpu_type`.

    Samples can miss a peak, so try the slice before moving the work.
    """
    used = _use(sampled)
    if used.empty:
        return UnknownWaste(f"No work on one whole GPU has samples of its memory. {IMPORT_SAMPLES}")
    offered = {pool.name: slices(pool) for pool in settings.cluster_pools()}
    fitted = [_fit(own, offered[str(pool)]) for pool, own in used.groupby("pool") if offered.get(str(pool))]
    if not fitted:
        return UnknownWaste(
            "No sampled GPU is of a type known to have MIG slices (A30, A100, H100, H200 or B200). "
            "If yours is, set its pool's `gpu_type`."
        )
    rows = sampled.describe(
        pd.concat(fitted)[["owner", *MEMORY_UNITS, "mig_slice", "gpu_hours", "cost"]], "workload"
    )
    commonest = next(iter(rows["mig_slice"].mode()), "")
    return measured(
        ReportTable("waste-memory", "Over-provisioned memory", rows, MEMORY_UNITS, MEMORY_NOTE),
        f"{counted(len(rows), 'workload')} held a whole GPU, but used only a part of its memory and time.",
        f"Split some GPUs into MIG slices, such as {commonest}, and try this work on them.",
    )


def slices(pool: PoolSettings) -> tuple[MigSlice, ...]:
    """The slices that a pool's GPUs offer, or none if their model is not listed.

    With no memory given, a model is taken in its first listed size.
    """
    name = (pool.gpu_type or "").lower()
    words, named = re.findall(r"[a-z0-9]+", name), re.search(r"\b(\d+) ?gb?\b", name.replace("_", " "))
    memory = pool.gpu_memory_gb or (int(named[1]) if named else None)
    for (model, gb), profiles in PROFILES.items():
        if model in words and (memory is None or abs(memory - gb) <= 0.03 * gb):
            return profiles
    return ()


def _pieces(held: pd.DataFrame) -> pd.DataFrame:
    """A row for each node of each allocation, under the allocation's index."""
    codes, texts = pd.factorize(held["ran_on"])
    named = [
        (code, *word.partition("=")[::2], len(words))
        for code, words in enumerate(map(str.split, texts))
        for word in words
    ]
    shapes = pd.DataFrame(named, columns=["code", "node", "said", "among"]).astype(
        {"code": int, "among": int}
    )
    shapes["said"] = pd.to_numeric(shapes["said"], errors="coerce")
    pieces = (
        held[["start", "end", "gpus"]]
        .assign(code=codes)
        .join(shapes.set_index("code"), on="code", how="inner")
    )
    return pieces.assign(gpus=pieces["said"].fillna(pieces["gpus"] / pieces["among"]))


def _nodes(pieces: pd.DataFrame, size: int, others: Floats, moments: Floats) -> tuple[Floats, Floats]:
    """How many nodes had jobs at each moment, and how many of them were not needed."""
    used = np.zeros(len(moments))
    for _, own in pieces.groupby("node"):
        used += _held(own, moments) > 1e-6
    by_count = np.ceil((_held(pieces, moments) + others) / size - 1e-6)
    # No two pieces of over half a node can share one.
    large = _held(pieces[pieces["gpus"] > size / 2].assign(gpus=1), moments)
    return used, np.maximum(used - np.maximum(by_count, large), 0)


def _others(pool: str, unplaced: pd.DataFrame, spans: ServiceSpans, moments: Floats) -> Floats:
    gpus = _held(unplaced[unplaced["pool"].isin([pool, ""])], moments)
    for own in (own for service, own in spans if service.pool == pool):
        gpus = gpus + own["held"].to_numpy()[np.searchsorted(own["start"], moments, side="right") - 1]
    return gpus


def _held(rows: pd.DataFrame, moments: Floats) -> Floats:
    first, last = (
        np.bincount(np.searchsorted(moments, rows[edge]), rows["gpus"], len(moments) + 1)
        for edge in ("start", "end")
    )
    return np.cumsum(first - last, dtype=float)[:-1]


def _use(sampled: WorkloadSamples) -> pd.DataFrame:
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


def _fit(used: pd.DataFrame, offered: tuple[MigSlice, ...]) -> pd.DataFrame:
    parts = []
    for part in offered:
        fits = (used["right_memory_gb"] <= part.memory_gb) & (used["peak_busy"] <= part.compute)
        own, used, freed = used[fits], used[~fits], 1 - 1 / part.per_gpu
        parts.append(
            own.assign(mig_slice=part.name, gpu_hours=own["gpu_hours"] * freed, cost=own["cost"] * freed)
        )
    return pd.concat(parts)


def _sevenths(eighth: int, quarter: int, half: int) -> tuple[MigSlice, ...]:
    sizes = (1, eighth, 7), (1, quarter, 4), (2, quarter, 3), (3, half, 2)
    return tuple(MigSlice(f"{cores}g.{gb}gb", gb, cores / 7, count) for cores, gb, count in sizes)


# By model and memory, the smallest first. A profile of which a GPU holds only one frees nothing by itself.
PROFILES = {
    ("a30", 24): (MigSlice("1g.6gb", 6, 1 / 4, 4), MigSlice("2g.12gb", 12, 2 / 4, 2)),
    ("a100", 80): _sevenths(10, 20, 40),
    ("a100", 40): _sevenths(5, 10, 20),
    ("h100", 80): _sevenths(10, 20, 40),
    ("h200", 141): _sevenths(18, 35, 71),
    ("b200", 180): _sevenths(23, 45, 90),
}


def _places_jobs(data: ReportData) -> bool:
    """Whether gpuplan chooses jobs' nodes. The simulated cluster needs no queue for that."""
    return bool(data.settings.held_queues or (data.synthetic and data.control["applied"].any()))
