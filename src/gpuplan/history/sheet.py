"""A user's table as text, whatever its format, with the faults found in it so far."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.domain.errors import InputError

MOST_FAULTS_SHOWN = 10


def column_name(heading: str) -> str:
    """`Run Seconds`, `run-seconds` and ` RUN_SECONDS ` are all `run_seconds`."""
    return re.sub(r"[\s-]+", "_", heading.strip().strip("\ufeff").lower())


@dataclass(slots=True)
class Sheet:
    """`cells` holds trimmed text, indexed by line in the file. An empty cell is the empty string."""

    path: Path
    cells: pd.DataFrame
    dot_may_group_thousands: bool = False
    faults: dict[tuple[int, str], str] = field(default_factory=dict)

    def text(self, column: str) -> "pd.Series[str]":
        """A column that is absent reads as empty."""
        if column in self.cells:
            return self.cells[column]
        return pd.Series("", index=self.cells.index, name=column, dtype="str")

    def reject(self, column: str, where: "pd.Series[Any]", fix: str) -> None:
        """Only a cell's first fault is kept: the later ones follow from it."""
        for line in where.index[where]:
            self.faults.setdefault((line, column), fix)

    def raise_faults(self) -> None:
        if not self.faults:
            return
        shown = [self._describe(*cell) for cell in sorted(self.faults)[:MOST_FAULTS_SHOWN]]
        rows = len({line for line, _ in self.faults})
        hidden = len(self.faults) - len(shown)
        more = f"; {hidden} more faults are not shown" if hidden else ""
        summary = f"{self.path}: {rows} bad {'row' if rows == 1 else 'rows'}, so nothing was read{more}."
        raise InputError("\n".join([*shown, summary]))

    def _describe(self, line: int, column: str) -> str:
        fix = self.faults[line, column]
        if not column:
            return f"{self.path}, line {line}: {fix}."
        value = self.text(column)[line]
        found = repr(value[:60]) if value else "the empty cell"
        return f"{self.path}, line {line}, column {column}: {found} {fix}."
