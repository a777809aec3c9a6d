"""A user's table as text, whatever its format, with what has been found in it so far."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.history.export import BadRow, Export, Hints, Kind

MOST_HEADINGS_SHOWN = 20


def column_name(heading: str) -> str:
    """`Run Seconds`, `run-seconds` and ` RUN_SECONDS ` are all `run_seconds`."""
    return re.sub(r"[\s-]+", "_", heading.strip().strip("\ufeff").lower())


def letters_of(heading: str) -> str:
    """`submit_time`, `SubmitTime` and `Submit time:` are all `submittime`."""
    return re.sub(r"[\W_]+", "", heading.lower())


@dataclass(slots=True)
class Sheet:
    """`cells` holds trimmed text, indexed by line in the file. An empty cell is the empty string."""

    path: Path
    cells: pd.DataFrame
    hints: Hints = field(default_factory=Hints)
    format: str = "CSV"
    place: str = "line"  # What the index counts.
    dot_may_group_thousands: bool = False
    headings: dict[str, str] = field(default_factory=dict)  # From a column's name to the file's spelling.
    faults: dict[tuple[int, str], str] = field(default_factory=dict)
    understood: list[str] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)

    def copy(self, hints: Hints) -> "Sheet":
        """Reading changes a sheet, so each try takes its own."""
        parts = {part.name: copy(getattr(self, part.name)) for part in fields(self)}
        return replace(Sheet(**parts), hints=hints)

    def text(self, column: str) -> "pd.Series[str]":
        """A column that is absent reads as empty."""
        if column in self.cells:
            return self.cells[column]
        return pd.Series("", index=self.cells.index, name=column, dtype="str")

    def heading(self, column: str) -> str:
        return self.headings.get(column, column)

    def list_headings(self) -> str:
        shown = [repr(self.heading(column)[:30]) for column in self.cells.columns[:MOST_HEADINGS_SHOWN]]
        return f"It has {', '.join(shown)}{' and more' if len(shown) < self.cells.shape[1] else ''}."

    def cite(self, column: str, line: Any) -> str:
        """The beginning of a message about one cell."""
        return f"{self.path}, {self.place} {line}, {self._describe_cell(line, column)}"

    def rename(self, column: str, ours: str) -> None:
        """Faults are still told under the file's own heading."""
        self.headings[ours] = self.headings.pop(column, column)
        self.cells = self.cells.rename(columns={column: ours})

    def adopt(self, usual_names: Mapping[str, Sequence[str]]) -> None:
        """Each of our columns that is absent takes over the first of its usual names that is present."""
        for ours, names in usual_names.items():
            theirs = next((name for name in (ours, *names) if name in self.cells), ours)
            if theirs != ours:
                self.rename(theirs, ours)

    def note(self, sentence: str) -> None:
        if sentence not in self.understood:
            self.understood.append(sentence)

    def reject(self, column: str, where: "pd.Series[Any]", fix: str) -> None:
        """Only a cell's first fault is kept: the later ones follow from it."""
        for line in where.index[where]:
            self.faults.setdefault((line, column), fix)

    def leave_out(self, table: pd.DataFrame, where: "pd.Series[bool]", reason: str) -> pd.DataFrame:
        """The rest of `table`. Rows that are left out on purpose are counted, and their faults forgotten."""
        if lines := set(where.index[where]):
            self.left_out[reason] += len(lines)
            self.faults = {cell: fix for cell, fix in self.faults.items() if cell[0] not in lines}
        return table[~where]

    def good(self, table: pd.DataFrame) -> pd.DataFrame:
        """The rows of `table`, which is indexed by line, that have no fault."""
        return table[~table.index.isin({line for line, _ in self.faults})]

    def bad_rows(self) -> tuple[BadRow, ...]:
        return tuple(
            BadRow(f"{self.place} {line}", "; ".join(self._describe(*cell) for cell in cells))
            for line, cells in groupby(sorted(self.faults), key=lambda cell: cell[0])
        )

    def export(self, kind: Kind, what: str, table: pd.DataFrame, stated: Iterable[str] = ()) -> Export:
        """`what` is the sort of table, such as "a job table". `table` holds only good rows."""
        renamed = [
            f"{ours} from {theirs!r}"
            for ours, theirs in self.headings.items()
            if ours != column_name(theirs) and ours in self.cells
        ]
        understood = ([f"Columns: {', '.join(renamed)}."] if renamed else []) + self.understood
        return Export(
            kind,
            f"{what} in {self.format}",
            table,
            tuple(stated),
            tuple(understood),
            dict(self.left_out),
            self.bad_rows(),
        )

    def _describe(self, line: int, column: str) -> str:
        fix = self.faults[line, column]
        return f"{self._describe_cell(line, column)} {fix}" if column else fix

    def _describe_cell(self, line: int, column: str) -> str:
        value = self.cells.at[line, column] if column in self.cells else ""
        found = repr(str(value)[:60]) if value else "the empty cell"
        return f"column {self.heading(column)}: {found}"
