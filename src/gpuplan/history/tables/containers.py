"""A sheet from any container."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from gpuplan.domain.errors import InputError
from gpuplan.history.export import Hints
from gpuplan.history.sheet import Sheet, column_name
from gpuplan.history.tables.delimited import read_delimited


def read_binary(path: Path, content: bytes, known: Collection[str], hints: Hints) -> Sheet | None:
    return None


def read_records(path: Path, document: Any, hints: Hints) -> Sheet:
    raise InputError(f"{path}: is JSON of a shape that gpuplan does not know.")


def read_text(path: Path, text: str, known: Collection[str], hints: Hints) -> Sheet:
    sheet = read_delimited(path, text, known)
    sheet.hints = hints
    for ours, theirs in hints.columns.items():
        sheet.rename(column_name(theirs), ours)
    return sheet
