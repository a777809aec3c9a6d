"""What each part of the report is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import pandas as pd

from gpuplan.config.settings import Settings
from gpuplan.domain.units import Instant

Unit: TypeAlias = Literal["hours", "money", "share", "count", "number", "time"]


@dataclass(frozen=True, slots=True, eq=False)
class Evidence:
    """All that is known of a period. Any table may be empty, and `jobs` also has the weeks before it.

    `holdings` is what services held in each step: `time` in seconds, `service`, `gpus` and `floor`. Where it
    is silent, gpuplan was not watching, and a service is taken to have held its peak.
    """

    settings: Settings
    start: Instant
    end: Instant
    zone: str
    jobs: pd.DataFrame
    demand: pd.DataFrame
    holdings: pd.DataFrame
    utilization: pd.DataFrame
    synthetic: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """`name` names its files. A column with no unit is text, and a missing value is unknown, never zero."""

    name: str
    title: str
    rows: pd.DataFrame
    units: Mapping[str, Unit] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True, slots=True)
class Finding:
    """Something worth acting on. `money` is None without prices, and `table` names its evidence."""

    what: str
    remedy: str
    gpu_hours: float
    money: float | None
    table: str
    is_waste: bool = True


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    tables: Sequence[Table] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
