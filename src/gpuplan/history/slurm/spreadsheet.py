"""An export of sacct that a spreadsheet has saved, with ids and times in its own spelling."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from gpuplan.history import values
from gpuplan.history.export import Hints
from gpuplan.history.jobs import to_instants
from gpuplan.history.sheet import Sheet
from gpuplan.history.slurm.notation import UNSET
from gpuplan.history.slurm.records import COLUMNS_READ, TIME_COLUMNS
from gpuplan.history.slurm.rows import FREE_TEXT, Fault, Row, column_name

ROWS_TO_JUDGE_BY = 20
_SACCTS_TIME = re.compile(r"\d{1,10}|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")


def sheet_rows(sheet: Sheet) -> Iterator[Row]:
    columns = list(map(column_name, sheet.cells.columns))
    return (Row(line, dict(zip(columns, cells, strict=True))) for line, *cells in sheet.cells.itertuples())


def tidied(rows: Iterable[Row | Fault]) -> Iterator[Row | Fault]:
    """Only the cells that are read. As numbers, job `7` and its step `7.0` are spelled alike.

    A step follows its job, and has neither a partition nor a user.
    """
    job = None
    for row in rows:
        if isinstance(row, Fault):
            yield row
            continue
        cells = {
            name: cell if name in FREE_TEXT else cell.strip()
            for name in COLUMNS_READ
            if (cell := row.cells.get(name)) is not None
        }
        column = "jobid" if "jobid" in cells else "jobidraw"
        written = cells.get(column, "")
        number = written.removesuffix(".0")
        if not (cells.get("partition") or cells.get("user")):
            cells[column] = f"{job}.0" if number == job else written
        elif number.isdecimal():
            cells[column] = job = number
        yield Row(row.line, cells)


def respelled(
    path: Path, rows: Iterable[Row | Fault], hints: Hints, notes: list[str]
) -> Iterable[Row | Fault]:
    """With times that sacct might have written. What had to be assumed is added to `notes`."""
    rows = iter(rows)
    first = list(islice(rows, ROWS_TO_JUDGE_BY))
    times = [row.cells.get(name, "") for row in first if isinstance(row, Row) for name in TIME_COLUMNS]
    is_sacct_spelling = [bool(_SACCTS_TIME.fullmatch(time)) for time in times if time not in UNSET]
    if sum(is_sacct_spelling) >= 0.9 * len(is_sacct_spelling):
        return chain(first, rows)
    every = [*first, *rows]
    whole = {row.line: row.cells for row in every if isinstance(row, Row)}
    cells = pd.DataFrame(list(whole.values()), index=list(whole), dtype="str").filter(TIME_COLUMNS)
    sheet = Sheet(path, cells.mask(cells.isin(UNSET), ""), hints)
    for column in cells.columns:
        instants = to_instants(values.times(sheet, column)).fillna(0)
        for line, instant in zip(whole, instants, strict=True):
            whole[line] = {**whole[line], column: f"{instant:.0f}"}
    notes += sheet.understood
    faults = {line: Fault(line, f"its {column} {fix}") for (line, column), fix in sheet.faults.items()}
    good = (Row(line, cells) for line, cells in whole.items() if line not in faults)
    return [*good, *faults.values(), *(row for row in every if isinstance(row, Fault))]
