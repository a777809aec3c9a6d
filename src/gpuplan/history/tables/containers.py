"""A sheet from any container, with the columns that the user has named."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from gpuplan.domain.errors import InputError
from gpuplan.history.export import Hints
from gpuplan.history.jobs import JOB_COLUMNS
from gpuplan.history.series.units import UNIT_NAMES
from gpuplan.history.sheet import Sheet, column_name, letters_of
from gpuplan.history.tables import records
from gpuplan.history.tables.delimited import read_delimited
from gpuplan.history.tables.workbook import read_workbook

OUR_COLUMNS = (*JOB_COLUMNS, "ended", "time", "service", "requests", "tokens", "busy", *UNIT_NAMES)


def read_binary(path: Path, content: bytes, known: Collection[str], hints: Hints) -> Sheet | None:
    """None if the content is neither Parquet nor a workbook."""
    if content.startswith(b"PAR1"):
        from gpuplan.history.tables.parquet import read_parquet

        return _hinted(read_parquet(path, content), hints)
    if content.startswith(b"PK\x03\x04"):
        return _hinted(read_workbook(path, content, _headings(known, hints)), hints)
    return None


def read_records(path: Path, document: Any, hints: Hints) -> Sheet:
    return _hinted(records.read_records(path, document), hints)


def read_text(path: Path, text: str, known: Collection[str], hints: Hints) -> Sheet:
    return _hinted(read_delimited(path, text, _headings(known, hints)), hints)


def _headings(known: Collection[str], hints: Hints) -> set[str]:
    return {letters_of(heading) for heading in (*known, *hints.columns.values())} - {""}


def _hinted(sheet: Sheet, hints: Hints) -> Sheet:
    sheet.hints = hints
    found = {ours: name for ours, theirs in hints.columns.items() if (name := _find(sheet, ours, theirs))}
    named = {ours: sheet.cells[name] for ours, name in found.items()}
    sheet.headings |= {ours: sheet.heading(name) for ours, name in found.items()}
    sheet.cells = sheet.cells.drop(columns=list(found.values())).assign(**named)
    return sheet


def _find(sheet: Sheet, ours: str, theirs: str) -> str | None:
    """None if the file needs no mapping, as one of several may not."""
    option = f"--column {ours}={theirs}"
    if theirs == "*" and ours in UNIT_NAMES:  # The unit of every series in a wide table.
        return None
    if column_name(theirs) in sheet.cells:
        if ours not in OUR_COLUMNS and (near := get_close_matches(ours, OUR_COLUMNS, n=1, cutoff=0.88)):
            raise InputError(f"{option}: gpuplan has no column {ours}. Is it {near[0]}?")
        return column_name(theirs)
    if ours in sheet.cells and ours in OUR_COLUMNS:
        sheet.note(f"It has no {theirs!r}, so {ours} is its own column of that name.")
        return None
    if ours in sheet.cells:
        raise InputError(f"{option}: gpuplan's name comes first. Write --column {theirs}={ours}.")
    near = get_close_matches(column_name(theirs), list(sheet.cells.columns), n=1)
    fix = f"Is it {sheet.heading(near[0])!r}?" if near else sheet.list_headings()
    raise InputError(f"{sheet.path}: has no column {theirs!r} for {option}. {fix}")
