"""The report's section on waste: every kind side by side, the most costly first.

Each kind is measured by a function in a `waste_by_*` module, and listed in `kinds_of_waste`.
"""

from functools import partial
from typing import NamedTuple

import pandas as pd

from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.sections import ReportTable, Section
from gpuplan.reports.usage.sections.waste_by_jobs import (
    failed_jobs,
    idle_notebooks,
    idle_startup,
    spot_candidates,
    timeouts,
)
from gpuplan.reports.usage.sections.waste_by_placement import fragmentation, underused_gpus
from gpuplan.reports.usage.sections.waste_by_services import (
    ServiceSpans,
    cold_starts,
    headroom,
    over_reservation,
    service_spans,
    surplus_replicas,
)
from gpuplan.reports.usage.sections.waste_measures import (
    AMOUNTS,
    MeasuredWaste,
    UnknownWaste,
    WasteResult,
    WorkloadSamples,
    sampled_workloads,
)
from gpuplan.reports.usage.usage_table import UsageTable

SPOT = "Eligible for spot capacity (not waste)"
NOTE = "Do not add these up: one GPU-hour can count under several kinds, as the last column says."
LIMITS = (
    "Idle notebooks, memory and start-up gaps cover only the work that has samples. Fragmentation takes "
    "services to fill the gaps between jobs, since their nodes are not recorded, and so may be understated."
)


class WasteKind(NamedTuple):
    """A row of the summary. `overlaps` names the kinds that may count the same GPU-hours."""

    name: str
    measure: "partial[WasteResult]"
    overlaps: str


def kinds_of_waste(
    data: ReportData, usage: UsageTable, spans: ServiceSpans, sampled: WorkloadSamples
) -> list[WasteKind]:
    settings, attempts = data.settings, usage.attempts
    kinds: list[tuple[str, partial[WasteResult], str]] = [
        (
            "Reservation above demand",
            partial(over_reservation, data, spans),
            "Includes over-provisioned replicas",
        ),
        ("Over-provisioned replicas", partial(surplus_replicas, spans), "Part of reservation above demand"),
        ("Idle notebooks", partial(idle_notebooks, sampled), "Memory, failed jobs"),
        ("Over-provisioned memory", partial(underused_gpus, sampled, settings), "Any kind but fragmentation"),
        ("Fragmentation", partial(fragmentation, data, usage, spans), "None: nothing held these GPUs"),
        ("Failed jobs", partial(failed_jobs, attempts), "Start-up gaps, idle notebooks, memory, spot"),
        ("Start-up gaps", partial(idle_startup, sampled), "Failed jobs, memory, spot"),
        ("Cold starts", partial(cold_starts, spans), "Reservation, replicas, memory, headroom"),
        (SPOT, partial(spot_candidates, attempts, settings), "Failed jobs, start-up gaps, memory"),
    ]
    return [WasteKind(*kind) for kind in kinds]


def section(data: ReportData, usage: UsageTable) -> Section:
    spans, sampled = service_spans(data, usage), sampled_workloads(data, usage.attempts)
    kinds = kinds_of_waste(data, usage, spans, sampled)
    results = [kind.measure() for kind in kinds]
    summary = _summary(kinds, results)
    ranked = [results[index] for index in summary.index]
    found = [(r.table, r.finding) for r in ranked if isinstance(r, MeasuredWaste) and r.finding]
    tables = [ReportTable("waste", "Waste, ranked", summary.reset_index(drop=True), AMOUNTS, NOTE)]
    tables += [table for table, _ in found]
    tables += filter(None, [timeouts(sampled), headroom(spans)])
    return Section("Waste", tables, [finding for _, finding in found], [LIMITS])


def _summary(kinds: list[WasteKind], results: list[WasteResult]) -> pd.DataFrame:
    """By money if every kind that was found has a price. Spot is no waste, so it comes last."""
    columns = ["kind", "gpu_hours", "cost", "found", "what_to_do", "overlaps_with"]
    cells = [(k.name, *_cells(result), k.overlaps) for k, result in zip(kinds, results, strict=True)]
    rows = pd.DataFrame(cells, columns=columns)
    rows = rows.astype(dict.fromkeys(AMOUNTS, float))
    priced = rows["cost"][rows["gpu_hours"] > 0].notna().all()
    order = ["cost", "gpu_hours"] if priced else "gpu_hours"
    waste = rows[rows["kind"] != SPOT].sort_values(order, ascending=False, kind="stable")
    return pd.concat([waste, rows[rows["kind"] == SPOT]])


def _cells(result: WasteResult) -> tuple[float | None, float | None, str, str]:
    if isinstance(result, UnknownWaste):
        return None, None, "Unknown.", result.why
    if (finding := result.finding) is None:
        return 0.0, 0.0, "None found.", "Nothing."
    return finding.gpu_hours, finding.money, finding.what, finding.remedy
