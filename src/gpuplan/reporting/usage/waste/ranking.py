"""Every kind of waste, side by side, the dearest first."""

from typing import NamedTuple

import pandas as pd

from gpuplan.reporting.usage import hours
from gpuplan.reporting.usage.parts import Evidence, Section, Table
from gpuplan.reporting.usage.waste import (
    cold_starts,
    failures,
    fragmentation,
    memory,
    notebooks,
    owners,
    replicas,
    reservation,
    serving,
    spot,
    startup,
)
from gpuplan.reporting.usage.waste.result import AMOUNTS, Measured, Result, Unknown

SPOT = "Eligible for spot capacity (not waste)"
NOTE = "Do not add these up: one GPU-hour can count under several kinds, as the last column says."
LIMITS = (
    "Idle notebooks, memory and start-up gaps cover only the work that has samples. Fragmentation takes "
    "services to fill the gaps between jobs, since their nodes are not recorded, and so may be understated."
)


class Kind(NamedTuple):
    name: str
    result: Result
    overlaps: str


def section(evidence: Evidence) -> Section:
    settings, attempts = evidence.settings, hours.attempts(evidence)
    spans, sampled = serving.spans(evidence, attempts), owners.sampled(evidence, attempts)
    kinds = [
        Kind("Reservation above demand", reservation.find(spans), "Includes over-provisioned replicas"),
        Kind("Over-provisioned replicas", replicas.find(spans), "Part of reservation above demand"),
        Kind("Idle notebooks", notebooks.find(sampled), "Memory, failed jobs"),
        Kind("Over-provisioned memory", memory.find(sampled, settings), "Any kind but fragmentation"),
        Kind("Fragmentation", fragmentation.find(evidence, attempts, spans), "None: nothing held these GPUs"),
        Kind("Failed jobs", failures.find(attempts), "Start-up gaps, idle notebooks, memory, spot"),
        Kind("Start-up gaps", startup.find(sampled), "Failed jobs, memory, spot"),
        Kind("Cold starts", cold_starts.find(spans), "Reservation, replicas, memory, headroom"),
        Kind(SPOT, spot.find(attempts, settings), "Failed jobs, start-up gaps, memory"),
    ]
    summary = _summary(kinds)
    ranked = [kinds[index].result for index in summary.index]
    found = [(r.table, r.finding) for r in ranked if isinstance(r, Measured) and r.finding]
    tables = [Table("waste", "Waste, ranked", summary.reset_index(drop=True), AMOUNTS, NOTE)]
    tables += [table for table, _ in found]
    tables += filter(None, [notebooks.timeouts(sampled), reservation.headroom(spans)])
    return Section("Waste", tables, [finding for _, finding in found], [LIMITS])


def _summary(kinds: list[Kind]) -> pd.DataFrame:
    """By money if every kind that was found has a price. Spot is no waste, so it comes last."""
    columns = ["kind", "gpu_hours", "cost", "found", "what_to_do", "overlaps_with"]
    rows = pd.DataFrame([(k.name, *_cells(k.result), k.overlaps) for k in kinds], columns=columns)
    rows = rows.astype(dict.fromkeys(AMOUNTS, float))
    priced = rows["cost"][rows["gpu_hours"] > 0].notna().all()
    waste = rows[rows["kind"] != SPOT]
    waste = waste.sort_values(
        ["cost", "gpu_hours"] if priced else "gpu_hours", ascending=False, kind="stable"
    )
    return pd.concat([waste, rows[rows["kind"] == SPOT]])


def _cells(result: Result) -> tuple[float | None, float | None, str, str]:
    if isinstance(result, Unknown):
        return None, None, "Unknown.", result.why
    if (finding := result.finding) is None:
        return 0.0, 0.0, "None found.", "Nothing."
    return finding.gpu_hours, finding.money, finding.what, finding.remedy
