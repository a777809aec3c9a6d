"""Each of the report's tables in full, as CSV and as JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.history.jobs import to_times
from gpuplan.reporting.replay_files import write_csv
from gpuplan.reporting.usage.parts import Finding, Table
from gpuplan.reporting.usage.period import local
from gpuplan.reporting.usage.report import Report

REPORT_VERSION = 1
INDEX = "report.json"


def write_tables(report: Report, folder: Path) -> None:
    evidence = report.evidence
    about = {
        "version": REPORT_VERSION,
        "start": local(evidence.start, evidence.zone).isoformat(),
        "end": local(evidence.end, evidence.zone).isoformat(),
        "time_zone": evidence.zone,
        "currency": evidence.settings.currency,
        "synthetic": evidence.synthetic,
    }
    found = pd.DataFrame(map(asdict, report.findings), columns=list(Finding.__dataclass_fields__))
    tables = [Table("findings", "Findings", found, {"gpu_hours": "hours", "money": "money"})]
    tables += report.tables.values()
    _remove_earlier_tables(folder)
    for table in tables:
        header, rows = list(table.rows.columns), _plain(table, evidence.zone)
        write_csv(folder / f"{table.name}.csv", header, rows)
        records = [dict(zip(header, row, strict=True)) for row in rows]
        described = {"title": table.title, "note": table.note, "units": dict(table.units), "rows": records}
        (folder / f"{table.name}.json").write_text(json.dumps(about | described), encoding="utf-8")
    notes = {section.title: list(section.notes) for section in report.sections}
    index = about | {"tables": [table.name for table in tables], "notes": notes}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def local_times(column: "pd.Series[Any]", zone: str) -> "pd.Series[Any]":
    times = column if isinstance(column.dtype, pd.DatetimeTZDtype) else to_times(column)
    return pd.Series(pd.DatetimeIndex(times).floor("s").tz_convert(zone), column.index)


def _plain(table: Table, zone: str) -> list[list[Any]]:
    rows = table.rows.copy()
    for name in rows:
        if table.units.get(str(name)) == "time" or isinstance(rows[name].dtype, pd.DatetimeTZDtype):
            rows[name] = local_times(rows[name], zone).map(pd.Timestamp.isoformat, na_action="ignore")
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
