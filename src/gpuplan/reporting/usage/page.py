"""The usage report as one self-contained HTML page."""

from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.history.jobs import to_instants
from gpuplan.reporting.html_page import write_page
from gpuplan.reporting.usage.bill import decimals_of
from gpuplan.reporting.usage.chargeback import TOTAL
from gpuplan.reporting.usage.charts import allocation_chart, team_chart
from gpuplan.reporting.usage.files import local_times
from gpuplan.reporting.usage.parts import Evidence, Finding, Table
from gpuplan.reporting.usage.period import local
from gpuplan.reporting.usage.report import Report

MOST_ROWS, LONGEST_CELL = 25, 400
FOLDED = ("hours_by_project", "hours_by_node", "cost_by_project", "bill")
_WORDS = {"gpu": "GPU", "gpus": "GPUs", "gb": "GB", "mig": "MIG", "cpu": "CPU"}


def write_report_page(report: Report, path: Path) -> None:
    evidence, ledger = report.evidence, report.ledger
    charts = {}
    if len(ledger.lines):
        charts["Who held the GPUs, over time"] = allocation_chart(evidence, ledger)
        charts["How busy the largest teams kept them"] = team_chart(ledger)
    write_page(
        "report.html",
        path,
        charts,
        report=report,
        has_history=bool(charts) or _has_samples(evidence),
        period=period_text(evidence),
        gpus=sum(node.gpus for node in evidence.settings.cluster_nodes()),
        totals=totals(report),
        findings=[(worth(finding, evidence), finding) for finding in report.top_findings],
        shown={name: _shown(table, evidence) for name, table in report.tables.items()},
    )


def period_text(evidence: Evidence) -> str:
    start, end = (local(time, evidence.zone) for time in (evidence.start, evidence.end))
    return f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}, {evidence.zone}"


def totals(report: Report) -> list[tuple[str, str, str]]:
    """Each is a name, a figure and a remark."""
    capacity = sum(pool.capacity.sum() for pool in report.ledger.pools)
    held, sampled, busy = report.ledger.lines[["gpu_hours", "sampled", "busy"]].sum()
    figures = [
        ("Capacity", f"{capacity:,.0f}", "GPU-hours"),
        ("Allocated", f"{held:,.0f}", f"GPU-hours, {held / capacity:.0%} of capacity"),
        ("Busy", "unknown", _why_unknown(report.evidence)),
    ]
    if sampled:
        remark = (
            f"of the {sampled:,.0f} GPU-hours with samples, which are {_share(sampled / held)} of allocated"
        )
        figures[2] = ("Busy", f"{busy:,.0f}", remark)
    if charges := report.tables.get("cost_by_team"):
        total = charges.rows.loc[charges.rows["payer"] == TOTAL, "cost"].iloc[-1]
        figures.append(("Cost", f"{total:,.0f}", f"{report.evidence.settings.currency}, with idle"))
    return figures


def _has_samples(evidence: Evidence) -> bool:
    times = to_instants(evidence.utilization["time"])
    return bool(times.between(evidence.start, evidence.end, inclusive="right").any())


def _why_unknown(evidence: Evidence) -> str:
    if _has_samples(evidence):
        return "the samples match no job or service on record; import the jobs too"
    return "no utilization samples"


def worth(finding: Finding, evidence: Evidence) -> str:
    if finding.money is None:
        return f"{finding.gpu_hours:,.0f} GPU-hours"
    return f"{finding.money:,.0f} {evidence.settings.currency}"


def _shown(table: Table, evidence: Evidence) -> dict[str, Any]:
    rows, currency = table.rows.head(MOST_ROWS), evidence.settings.currency
    if table.name == "cost_by_team" and len(table.rows) > MOST_ROWS:
        rows = pd.concat([rows.head(MOST_ROWS - 2), table.rows.tail(2)])  # Idle and the total.
    units = [table.units.get(name) for name in rows.columns]
    columns = [_cells(rows[name], unit, evidence) for name, unit in zip(rows.columns, units, strict=True)]
    return {
        "header": [_heading(name, unit, currency) for name, unit in zip(rows.columns, units, strict=True)],
        "rows": list(zip(*columns, strict=True)),
        "is_text": [unit is None for unit in units],
        "folded": table.name in FOLDED,
    }


def _heading(name: str, unit: str | None, currency: str) -> str:
    words = " ".join(_WORDS.get(word, word) for word in name.split("_")).replace("GPU hour", "GPU-hour")
    return words[:1].upper() + words[1:] + (f" ({currency})" if unit == "money" else "")


def _cells(column: "pd.Series[Any]", unit: str | None, evidence: Evidence) -> list[str]:
    money = f",.{decimals_of(evidence.settings.currency)}f"
    forms = {"hours": ",.1f", "money": money, "count": ",.0f", "number": ",.6g"}
    form = (forms | {"time": "%Y-%m-%d %H:%M"}).get(unit or "", "")
    values = local_times(column, evidence.zone) if unit == "time" else column
    if unit == "number":
        values = values.astype(float).round(2)
    missing = "unknown" if unit else ""
    if unit == "share":
        return [missing if pd.isna(value) else _share(value) for value in values]
    return [missing if pd.isna(value) else format(value, form)[:LONGEST_CELL] for value in values]


def _share(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
