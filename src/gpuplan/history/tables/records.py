"""A sheet from JSON records: JSON Lines, an array of objects, an object that holds one, or a data frame."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.domain.errors import InputError
from gpuplan.history.sheet import Sheet, column_name
from gpuplan.history.tables.cells import cell_text
from gpuplan.history.tables.documents import JsonLines
from gpuplan.history.tables.grid import ROWS_AT_ONCE, with_cells
from gpuplan.history.tables.limits import check_shape

INDEX = "__index_level_0__"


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
    if (rows := _from_frame(document)) is not None:
        return rows
    lists = [value for value in document.values() if isinstance(value, list)]
    tables = [rows for rows in lists if rows and isinstance(rows[0], dict)]
    return max(tables, key=len, default=[document])


def _from_frame(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of a data frame that was saved by column, by index, or split into headings and data."""
    match document:
        case {"columns": list(names), "data": list(rows)} if _are_alike([names, *rows], list):
            labels = document.get("index")
            if _are_alike([rows, labels], list):
                names = [INDEX, *names]
                rows = [[label, *row] for label, row in zip(document["index"], rows, strict=True)]
            return [dict(zip(map(cell_text, names), row, strict=True)) for row in rows]
    parts = list(document.values())
    if _are_alike(parts, list) and not any(isinstance(cell, dict) for part in parts for cell in part[:1]):
        return [dict(zip(document, row, strict=True)) for row in zip(*parts, strict=True)]
    if not _are_alike(parts, dict) or any(part.keys() != parts[0].keys() for part in parts):
        return None
    if _are_numbered(document) and not _are_numbered(parts[0]):
        return [{INDEX: label, **row} for label, row in document.items()]
    return [{INDEX: label, **{name: part[label] for name, part in document.items()}} for label in parts[0]]


def _are_numbered(labels: Iterable[str]) -> bool:
    return all(any(map(str.isdigit, label)) for label in labels)


def _are_alike(parts: list[Any], kind: type[list[Any] | dict[str, Any]]) -> bool:
    return all(isinstance(part, kind) for part in parts) and len({len(part) for part in parts}) == 1


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """`{"resources": {"gpus": 8}}` has the column `resources.gpus`."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, cell_text(value)
