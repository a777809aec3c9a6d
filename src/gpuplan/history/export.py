"""What a reader is told about a user's file, and what it makes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

import pandas as pd


@dataclass(frozen=True, slots=True)
class Hints:
    """What a file cannot say for itself. Each is the command-line option of the same name."""

    columns: Mapping[str, str] = field(default_factory=dict)  # From our name to the file's.
    time_zone: ZoneInfo | None = None
    dates: Literal["day-first", "month-first"] | None = None
    origin: datetime | None = None
    duration_unit: Literal["seconds", "minutes", "hours", "days"] | None = None
    service: str | None = None
    node: str | None = None
    job: str | None = None


class BadRow(NamedTuple):
    """`place` reads like "line 7" or "job 3"; `fault` says what is wrong and how to put it right."""

    place: str
    fault: str


@dataclass(frozen=True, eq=False)
class Export:
    """Every row of the file is in `table`, counted in `left_out` under its reason, or in `bad_rows`."""

    kind: Literal["jobs", "demand", "utilization"]
    format: str
    table: pd.DataFrame
    stated: tuple[str, ...] = ()  # The table's other columns hold only defaults.
    understood: tuple[str, ...] = ()  # Sentences for the user: columns, units, zone, coverage.
    left_out: Mapping[str, int] = field(default_factory=dict)
    bad_rows: tuple[BadRow, ...] = ()
