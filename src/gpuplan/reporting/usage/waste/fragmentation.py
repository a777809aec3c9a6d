"""Jobs spread over more nodes than they need, so that free GPUs lie in pieces."""

import numpy as np
import pandas as pd

from gpuplan.domain.units import HOUR, MINUTE, Floats
from gpuplan.reporting.usage.parts import Evidence, Table, Unit
from gpuplan.reporting.usage.prices import pool_prices
from gpuplan.reporting.usage.waste.result import Result, Unknown, counted, measured
from gpuplan.reporting.usage.waste.serving import Spans

MOST_MOMENTS = 2000
UNITS: dict[str, Unit] = {
    "gpus_per_node": "count",
    "mean_nodes_with_jobs": "number",
    "mean_nodes_to_empty": "number",
    "most_nodes_to_empty": "count",
}
NOTE = (
    "Counts GPUs only: CPUs, memory or the network may keep jobs apart. Services, and jobs whose nodes are "
    "not known, are taken to fill the gaps first. An empty node saves money only if it is used or given up."
)


def find(evidence: Evidence, attempts: pd.DataFrame, spans: Spans) -> Result:
    nodes = pd.DataFrame(evidence.settings.cluster_nodes()).set_index("name")[["pool", "gpus"]]
    pieces = _pieces(attempts).join(nodes.rename(columns={"gpus": "size"}), on="node", how="inner")
    if pieces.empty:
        return Unknown("No job names a configured node. Import jobs with `ran_on`, or `sacct`'s NodeList.")
    seconds = evidence.end - evidence.start
    count = min(int(np.ceil(seconds / (5 * MINUTE))), MOST_MOMENTS)
    moments = evidence.start + (np.arange(count) + 0.5) * seconds / count
    unplaced = attempts.loc[~attempts.index.isin(pieces.index), ["start", "end", "gpus", "pool"]]
    records = []
    for _, own in pieces.groupby(["pool", "size"]):
        pool, size = own["pool"].iloc[0], int(own["size"].iloc[0])
        used, spare = _nodes(own, size, _others(pool, unplaced, spans, moments), moments)
        hours = spare * size * seconds / count / HOUR
        cost = (hours * pool_prices(evidence.settings, pool, moments)).sum()
        records.append((pool, size, used.mean(), spare.mean(), int(spare.max()), hours.sum(), cost))
    rows = pd.DataFrame(records, columns=["pool", *UNITS, "gpu_hours", "cost"])
    return measured(
        Table("waste-fragmentation", "Fragmentation, and nodes that could be emptied", rows, UNITS, NOTE),
        "Jobs were spread over more nodes than they needed. Packed together, they would have left "
        f"up to {counted(rows['most_nodes_to_empty'].max(), 'more node')} of a pool empty at a time.",
        "Place small jobs on the fullest node that fits, so that whole nodes stay free for large ones.",
    )


def _pieces(attempts: pd.DataFrame) -> pd.DataFrame:
    """A row for each node of each attempt, under the attempt's index."""
    codes, texts = pd.factorize(attempts["ran_on"])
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
        attempts[["start", "end", "gpus"]]
        .assign(code=codes)
        .join(shapes.set_index("code"), on="code", how="inner")
    )
    return pieces.assign(gpus=pieces["said"].fillna(pieces["gpus"] / pieces["among"]))


def _nodes(pieces: pd.DataFrame, size: int, others: Floats, moments: Floats) -> tuple[Floats, Floats]:
    """Those that had jobs at each moment, and how many of them were not needed."""
    used = np.zeros(len(moments))
    for _, own in pieces.groupby("node"):
        used += _held(own, moments) > 1e-6
    by_count = np.ceil((_held(pieces, moments) + others) / size - 1e-6)
    # No two pieces of over half a node can share one.
    large = _held(pieces[pieces["gpus"] > size / 2].assign(gpus=1), moments)
    return used, np.maximum(used - np.maximum(by_count, large), 0)


def _others(pool: str, unplaced: pd.DataFrame, spans: Spans, moments: Floats) -> Floats:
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
