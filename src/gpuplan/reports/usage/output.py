"""The usage report as files: one self-contained HTML page, and each table as CSV and JSON."""

import html
import json
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.model.units import HOUR
from gpuplan.model.wording import counted
from gpuplan.reports.formatting import TextTable
from gpuplan.reports.pages import DOWN, HEADROOM, JOBS, SERVING, styled, write_csv, write_page
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.report import Report
from gpuplan.reports.usage.sections import IDLE, TOTAL, UNKNOWN, Finding, ReportTable
from gpuplan.reports.usage.sections.chargeback import decimals_of
from gpuplan.reports.usage.usage_table import LEAST_HOURS, UsageTable, step_edges

MOST_ROWS, LONGEST_CELL = 25, 400
FOLDED = ("hours_by_project", "hours_by_node", "cost_by_project", "bill")
# Hours and money add up over a table's rows, except for these. So do these counts.
_NOT_SUMMED = ("cost_per_busy_gpu_hour", "applied_hours", "hours")
_SUMMED_COUNTS = ("runs", "jobs", "still_waiting", "cold_starts", "from_zero")
_WORDS = {"gpu": "GPU", "gpus": "GPUs", "gb": "GB", "mig": "MIG", "cpu": "CPU"}

MOST_POINTS, MOST_BARS, LONGEST_LABEL = 400, 12, 30
BUSY, NOT_BUSY = "#2e7d5b", "#e4a6a1"
IDLE_COLOUR = "#e6e9ee"

NOTABLE_UNKNOWN = 0.02

REPORT_VERSION = 1
INDEX = "report.json"


def write_report_page(report: Report, path: Path) -> None:
    data, usage = report.data, report.usage
    charts = {}
    if len(usage.lines) or usage.capacity - usage.unknown >= LEAST_HOURS:
        charts["Who held the GPUs, over time"] = _allocation_chart(data, usage)
    if len(usage.lines):
        charts["How busy the largest teams kept them"] = _team_chart(usage)
    write_page(
        "report.html",
        path,
        charts,
        report=report,
        has_history=bool(charts) or _has_samples(data),
        period=period_text(data),
        cautions=cautions(report),
        gpus=sum(node.gpus for node in data.settings.cluster_nodes()),
        totals=[*totals(report), *_lent(report)],
        findings=[(worth(finding, data), finding) for finding in report.top_findings],
        shown={name: _shown(table, data) for name, table in report.tables.items()},
    )


def write_tables(report: Report, folder: Path) -> None:
    """Write every table in full, as CSV and JSON, and an index of them.

    An unknown value is empty in CSV and `null` in JSON. In CSV, an apostrophe precedes text that a
    spreadsheet would run. The index, `report.json`, has the period, the `tables`, the `notes`,
    `unknown_gpu_hours`, the `cautions` about missing data, and whether the month is `closed`. Every JSON file
    has a `version`.
    """
    data = report.data
    start, end = data.local_period
    about = {
        "version": REPORT_VERSION,
        "start": start.isoformat(),
        "end": end.isoformat(),
        "time_zone": data.zone,
        "currency": data.settings.currency,
        "synthetic": data.synthetic,
    }
    found = pd.DataFrame(map(asdict, report.findings), columns=list(Finding.__dataclass_fields__))
    tables = [ReportTable("findings", "Findings", found, {"gpu_hours": "hours", "money": "money"})]
    tables += report.tables.values()
    _remove_earlier_tables(folder)
    for table in tables:
        header, rows = list(table.rows.columns), _plain(table, data.zone)
        write_csv(folder / f"{table.name}.csv", header, rows)
        records = [dict(zip(header, row, strict=True)) for row in rows]
        described = {"title": table.title, "note": table.note, "units": dict(table.units), "rows": records}
        (folder / f"{table.name}.json").write_text(json.dumps(about | described), encoding="utf-8")
    notes = {section.title: list(section.notes) for section in report.sections}
    about |= {"unknown_gpu_hours": round(report.usage.unknown, 4), "cautions": cautions(report)}
    index = about | {
        "closed": bool(data.closed_bill),
        "tables": [table.name for table in tables],
        "notes": notes,
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def period_text(data: ReportData) -> str:
    start, end = data.local_period
    return f"{start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}, {data.zone}"


def totals(report: Report) -> list[tuple[str, str, str]]:
    """The headline figures, each as a name, a figure and a remark."""
    capacity, unknown = report.usage.capacity, report.usage.unknown
    held, sampled, busy = report.usage.lines[["gpu_hours", "sampled", "busy"]].sum()
    figures = [
        ("Capacity", f"{capacity:,.0f}", "GPU-hours"),
        ("Allocated", f"{held:,.0f}", f"GPU-hours, {held / capacity:.0%} of capacity"),
        ("Busy", "unknown", _why_unknown(report.data)),
    ]
    if sampled:
        share = _share(sampled / held)
        remark = f"of the {sampled:,.0f} GPU-hours with samples, which are {share} of allocated"
        figures[2] = ("Busy", f"{busy:,.0f}", remark)
    if has_unknown := unknown >= LEAST_HOURS:
        known = capacity - unknown
        of_known = (
            f"{held / known:.0%} of the {known:,.0f} with data"
            if known >= LEAST_HOURS
            else "as none has data"
        )
        figures[1] = ("Allocated", f"{held:,.0f}", f"GPU-hours, {of_known}")
        figures.append(("No data", f"{unknown:,.0f}", f"GPU-hours, {_share(unknown / capacity)} of capacity"))
    if charges := report.tables.get("cost_by_team"):
        costs = dict(zip(charges.rows["payer"], charges.rows["cost"], strict=True))
        remark = f"{report.data.settings.currency}, of which {costs[IDLE]:,.0f} idle"
        remark += f" and {costs[UNKNOWN]:,.0f} with no data" if has_unknown and UNKNOWN in costs else ""
        figures.append(("Cost", f"{costs[TOTAL]:,.0f}", remark))
    return figures


def cautions(report: Report) -> list[str]:
    """What a reader must know before relying on the figures."""
    share, found = report.usage.unknown / report.usage.capacity, []
    if share >= NOTABLE_UNKNOWN:
        found.append(
            f"There is no data for {_share(share)} of this period's GPU-hours. They count as unknown, not as "
            "idle, and teams may have used more than they are charged for. Import the jobs and demand of "
            "that time with `gpuplan import`, or choose another period."
        )
    if report.data.is_left_open:
        found.append(
            "The month was not closed, as most of it is unknown. To close it anyway, add `--reissue`."
        )
    return found


def worth(finding: Finding, data: ReportData) -> str:
    if finding.money is None:
        return f"{finding.gpu_hours:,.0f} GPU-hours"
    return f"{finding.money:,.0f} {data.settings.currency}"


def text_table(table: ReportTable, data: ReportData) -> TextTable:
    """The table as the page shows it, for the terminal."""
    shown = _shown(table, data)
    return TextTable(table.title, shown["header"], shown["rows"])


def _lent(report: Report) -> list[tuple[str, str, str]]:
    if not (lending := report.tables.get("savings-lending")):
        return []
    hours, money = lending.rows[["lent_gpu_hours", "worth"]].sum(skipna=False)
    priced = "" if pd.isna(money) else f", worth {money:,.0f} {report.data.settings.currency}"
    return [("Lent to jobs", f"{hours:,.0f}", f"GPU-hours{priced}")]


def _has_samples(data: ReportData) -> bool:
    times = to_instants(data.utilization["time"])
    return bool(times.between(data.start, data.end, inclusive="right").any())


def _why_unknown(data: ReportData) -> str:
    if _has_samples(data):
        return "the samples match no job or service on record; import the jobs too"
    return "no utilization samples"


def _shown(table: ReportTable, data: ReportData) -> dict[str, Any]:
    """A long table keeps its first and its closing rows. One row sums up the rest, and one the whole."""
    rows, currency = table.rows, data.settings.currency
    units = [table.units.get(name) for name in rows.columns]

    def cells(part: pd.DataFrame) -> list[tuple[str, ...]]:
        columns = (_cells(part[name], unit, data) for name, unit in zip(rows.columns, units, strict=True))
        return list(zip(*columns, strict=True))

    def summed(label: str, part: pd.DataFrame) -> tuple[str, ...]:
        sums = (_sum(part[name], unit, data) for name, unit in zip(rows.columns[1:], units[1:], strict=True))
        return label, *sums

    names = rows.iloc[:, 0].tail(3).tolist() if len(rows) else []
    has_total, hidden = names[-1:] == [TOTAL], max(len(rows) - MOST_ROWS, 0)
    if hidden:
        closing = len(rows) - len(list(takewhile((IDLE, UNKNOWN, TOTAL).__contains__, reversed(names))))
        more = summed(f"({counted(hidden, 'more row')})", rows.iloc[closing - hidden : closing])
        shown = [*cells(rows.iloc[: closing - hidden]), more, *cells(rows.iloc[closing:])]
        shown += [] if has_total else [summed(TOTAL, rows)]
    else:
        shown = cells(rows)
    return {
        "header": [_heading(name, unit, currency) for name, unit in zip(rows.columns, units, strict=True)],
        "rows": shown,
        "hidden": hidden,
        "has_total": has_total or bool(hidden),
        "is_text": [unit is None for unit in units],
        "folded": table.name in FOLDED,
    }


def _sum(column: "pd.Series[Any]", unit: str | None, data: ReportData) -> str:
    """Empty for a column that does not add up. A cost is unknown if any part of it is."""
    if column.name in _NOT_SUMMED or not (unit in ("hours", "money") or column.name in _SUMMED_COUNTS):
        return ""
    return _cells(pd.Series([column.sum(skipna=unit != "money", min_count=1)]), unit, data)[0]


def _heading(name: str, unit: str | None, currency: str) -> str:
    words = " ".join(_WORDS.get(word, word) for word in name.split("_")).replace("GPU hour", "GPU-hour")
    return words[:1].upper() + words[1:] + (f" ({currency})" if unit in ("money", "price") else "")


def _cells(column: "pd.Series[Any]", unit: str | None, data: ReportData) -> list[str]:
    money = f",.{decimals_of(data.settings.currency)}f"
    forms = {"hours": ",.1f", "money": money, "count": ",.0f", "number": ",.6g", "amount": ",.2f"}
    form = (forms | {"time": "%Y-%m-%d %H:%M"}).get(unit or "", "")
    values = _local_times(column, data.zone) if unit == "time" else column
    if unit == "number":
        values = values.astype(float).round(2)
    missing = "unknown" if unit else ""
    if unit == "price":
        return [
            "none" if pd.isna(value) else format(value, money if round(value, 2) == value else "g")
            for value in values
        ]
    if unit == "share":
        return [missing if pd.isna(value) else _share(value) for value in values]
    return [missing if pd.isna(value) else format(value, form)[:LONGEST_CELL] for value in values]


def _share(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 0.99999 else f"{share:.0%}"


def _allocation_chart(data: ReportData, usage: UsageTable) -> Any:
    edges, pools = step_edges(data), usage.pools
    firsts = np.arange(0, len(edges) - 1, -(-len(edges) // MOST_POINTS))
    bounds = np.append(edges[firsts], edges[-1])
    times = pd.to_datetime(bounds.round(), unit="s", utc=True).tz_convert(data.zone).tz_localize(None)
    layers = [
        ("Jobs", [pool.jobs for pool in pools], JOBS),
        ("Serving", [pool.serving.sum(axis=0) for pool in pools], SERVING),
        ("Held by services above demand", [pool.above_demand.sum(axis=0) for pool in pools], HEADROOM),
        ("Idle", [pool.idle for pool in pools], IDLE_COLOUR),
        ("No data", [pool.unknown for pool in pools], None),
    ]
    figure = go.Figure()
    for name, hours, colour in layers:
        gpus = (np.add.reduceat(np.sum(hours, axis=0), firsts) * HOUR / np.diff(bounds)).round(1)
        if gpus.any():
            look: dict[str, Any] = {"fillcolor": colour or "white"}
            look["line"] = {"width": 0, "color": colour or DOWN, "shape": "hv"}
            look["fillpattern"] = {} if colour else {"shape": "/", "fgcolor": DOWN, "solidity": 0.12}
            figure.add_scatter(x=times, y=np.append(gpus, gpus[-1]), name=name, stackgroup="gpus", **look)
    return styled(figure, "GPUs").update_layout(xaxis_title=data.zone)


def _team_chart(usage: UsageTable) -> Any:
    by_team = usage.lines.groupby("team")[["gpu_hours", "sampled", "busy"]].sum()
    sums = by_team.nlargest(MOST_BARS, "gpu_hours")
    layers = [
        ("Busy", sums["busy"], BUSY),
        ("Allocated, not busy", sums["sampled"] - sums["busy"], NOT_BUSY),
        ("Allocated, no samples", sums["gpu_hours"] - sums["sampled"], DOWN),
    ]
    places = list(range(len(sums)))
    bars = [
        go.Bar(x=hours.round(1), y=places, name=name, marker_color=colour, orientation="h")
        for name, hours, colour in layers
        if hours.sum() > 1e-6
    ]
    # Plotly reads some tags in a label.
    labels = [html.escape(team[:LONGEST_LABEL], quote=False) for team in sums.index]
    return styled(go.Figure(bars), "").update_layout(
        barmode="stack",
        height=120 + 28 * len(sums),
        hovermode="y unified",
        xaxis_title="GPU-hours",
        yaxis={"tickvals": places, "ticktext": labels, "autorange": "reversed"},
    )


def _local_times(column: "pd.Series[Any]", zone: str) -> "pd.Series[Any]":
    times = column if isinstance(column.dtype, pd.DatetimeTZDtype) else to_times(column)
    return pd.Series(pd.DatetimeIndex(times).floor("s").tz_convert(zone), column.index)


def _plain(table: ReportTable, zone: str) -> list[list[Any]]:
    rows = table.rows.copy()
    for name in rows:
        if table.units.get(str(name)) == "time" or isinstance(rows[name].dtype, pd.DatetimeTZDtype):
            rows[name] = _local_times(rows[name], zone).map(pd.Timestamp.isoformat, na_action="ignore")
        elif rows[name].dtype == float:
            rows[name] = rows[name].round(4).where(rows[name].abs() < float("inf"))
    return list(rows.astype(object).where(rows.notna(), None).to_numpy().tolist())


def _remove_earlier_tables(folder: Path) -> None:
    """Another period's table, left beside this one's, would pass for part of it."""
    try:
        earlier = set(json.loads((folder / INDEX).read_bytes())["tables"])
    except (OSError, ValueError, KeyError, TypeError):
        return
    for path in folder.iterdir():
        if path.stem in earlier and path.suffix in (".csv", ".json"):
            path.unlink()
