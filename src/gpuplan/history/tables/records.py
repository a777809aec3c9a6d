"""A sheet from JSON records: JSON Lines, an array of objects, or an object that holds one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet, column_name
from gpuplan.history.tables.cells import cell_text
from gpuplan.history.tables.documents import JsonLines
from gpuplan.history.tables.grid import ROWS_AT_ONCE, with_cells
from gpuplan.history.tables.limits import check_shape


def numbered_records(path: Path, document: Any) -> tuple[Sheet, list[tuple[int, dict[str, Any]]]]:
    """The objects, and an empty sheet that has the faults of whatever is not one."""
    if isinstance(document, JsonLines):
        sheet = Sheet(path, pd.DataFrame(), format="JSON Lines")
        sheet.faults = {(line, ""): fault for line, fault in document.faults.items()}
        numbered = list(zip(document.lines, document, strict=True))
    else:
        sheet = Sheet(path, pd.DataFrame(), format="JSON", place="record")
        numbered = list(enumerate(_records(document), 1))
    for number, record in numbered:
        if not isinstance(record, dict):
            sheet.faults[number, ""] = "is not an object; write each row as one"
    records = [(number, record) for number, record in numbered if isinstance(record, dict)]
    if not records:
        raise InputError(f"{path}: has no records. A table in JSON is one object for each row.")
    return sheet, records


def read_records(path: Path, document: Any) -> Sheet:
    sheet, records = numbered_records(path, document)
    names: dict[str, str] = {}
    parts = []
    for first in range(0, len(records), ROWS_AT_ONCE):
        rows = {}
        for number, record in records[first : first + ROWS_AT_ONCE]:
            rows[number] = {
                names.get(key) or names.setdefault(key, column_name(key) or "_"): text
                for key, text in _flattened(record)
            }
            check_shape(path, len(records), len(names))
        parts.append(pd.DataFrame(list(rows.values()), list(rows), dtype="str"))
    cells = pd.concat(parts).astype("str")
    spellings = {name: key for key, name in reversed(names.items())}
    return with_cells(sheet, cells, [spellings[name] for name in cells.columns])


def _records(document: list[Any] | dict[str, Any]) -> list[Any]:
    if isinstance(document, list):
        return document
    lists = [value for value in document.values() if isinstance(value, list)]
    tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
    return max(tables, key=len, default=[document])


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """`{"resources": {"gpus": 8}}` has the column `resources.gpus`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, cell_text(value)
