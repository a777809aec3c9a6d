"""What the search for one kind of waste comes back with."""

from dataclasses import dataclass
from typing import TypeAlias

import pandas as pd

from gpuplan.reporting.usage.parts import Finding, Table, Unit

AMOUNTS: dict[str, Unit] = {"gpu_hours": "hours", "cost": "money"}
IMPORT_JOBS = "No job ran in the period. Import the jobs, as `sacct` output or a CSV, with `gpuplan import`."
IMPORT_DEMAND = "No service has demand in the period. Configure the services, and import their demand."
IMPORT_SAMPLES = "Import utilization samples, from DCGM or `nvidia-smi`, with `gpuplan import`."


@dataclass(frozen=True, slots=True)
class Unknown:
    """`why` also says what to import."""

    why: str


@dataclass(frozen=True, slots=True)
class Measured:
    """The table has `gpu_hours` and `cost`. With no `finding`, the evidence was there and showed no waste."""

    table: Table
    finding: Finding | None


Result: TypeAlias = Unknown | Measured


def measured(table: Table, what: str, remedy: str) -> Measured:
    """Keeps the rows that waste something, the worst first."""
    rows = table.rows[table.rows["gpu_hours"] > 0]
    order = "cost" if rows["cost"].notna().all() else "gpu_hours"
    rows = rows.sort_values(order, ascending=False, kind="stable", ignore_index=True)
    finding = Finding(what, remedy, float(rows["gpu_hours"].sum()), money(rows), table.name)
    kept = Table(table.name, table.title, rows, {**table.units, **AMOUNTS}, table.note)
    return Measured(kept, finding if len(rows) else None)


def money(rows: pd.DataFrame) -> float | None:
    """Unknown if any part is, since the rest would pass for the whole."""
    return float(rows["cost"].sum()) if rows["cost"].notna().all() else None


def totals(rows: pd.DataFrame, by: list[str], columns: list[str]) -> pd.DataFrame:
    groups = rows.groupby(by, dropna=False, observed=True)
    return groups[columns].sum(skipna=False).reset_index()


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"
