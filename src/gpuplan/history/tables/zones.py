"""From the time on a wall clock to the moment that it was."""

import re
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.history.export import UnsettledError
from gpuplan.history.jobs import TIME
from gpuplan.history.sheet import Sheet

# Only those that mean one thing: CST, IST and BST do not, and count as local time.
HOURS_AHEAD = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3,
    "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7,
    "HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11,
}  # fmt: skip


def in_utc(wall: "pd.Series[Any]") -> "pd.Series[Any]":
    moments: pd.Series[Any] = wall.dt.tz_localize("UTC").astype(TIME)
    return moments


def from_local(
    sheet: Sheet, column: str, wall: "pd.Series[Any]", not_before: "pd.Series[Any] | None" = None
) -> "pd.Series[Any]":
    """`wall` holds the column's times that state no zone."""
    zone, heading = sheet.hints.time_zone, sheet.heading(column)
    if wall.empty or re.search(r"(?i)(?<![a-z])(utc|gmt)(?![a-z]| ?[+-])", heading):
        return in_utc(wall)
    if zone is None:
        if 2 * len(wall) > sheet.text(column).str.contains("[0-9]").sum():
            raise UnsettledError(
                f"{sheet.cite(column, wall.index[0])} has no time zone. "
                "Give one with --time-zone, like UTC or Europe/Berlin.",
                "time_zone",
            )
        sheet.reject(column, wall.notna(), "has no time zone; add one, or give --time-zone")
        return in_utc(wall.iloc[:0])
    sheet.note(f"Local times are in {zone.key}.")
    one, other = (
        wall.dt.tz_localize(zone, ambiguous=np.full(len(wall), summer), nonexistent="NaT").astype(TIME)
        for summer in (True, False)
    )
    sheet.reject(
        column, one.isna(), f"was skipped when the clocks of {zone.key} went forward; check --time-zone"
    )
    first: pd.Series[Any] = one.where(one <= other, other)
    second = other.where(one <= other, one)
    if not (repeated := first < second).any():
        return first
    later = _after_the_step_back(sheet, wall, repeated)
    if not_before is not None:
        later |= first < not_before[wall.index]
    sheet.note(
        f"{heading!r} has {repeated.sum():,} in an hour that came twice as the clocks went back. "
        "Each is in the first, unless the order of times shows otherwise."
    )
    return first.mask(later, second)


def _after_the_step_back(
    sheet: Sheet, wall: "pd.Series[Any]", repeated: "pd.Series[bool]"
) -> "pd.Series[bool]":
    """In a file that is in order of time, the repeated hour begins again where the clock steps back."""
    service = sheet.text("service")[wall.index]
    step = wall.groupby(service).diff().dt.total_seconds()
    if (step[~repeated] < 0).any():
        return pd.Series(False, index=wall.index)
    # Many jobs may share a time, but a service has one sample for each.
    back = (step <= 0) if "service" in sheet.cells and step[~repeated].ne(0).all() else (step < 0)
    since: pd.Series[Any] = (back & repeated).groupby([service, wall.dt.normalize()]).cummax()
    return since.astype(bool) & repeated
