"""What the terminal and the pages share: tables of text, durations, and times in this machine's zone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from gpuplan.model.units import DAY, HOUR, MINUTE, Instant
from gpuplan.model.wording import printable

_ISO = re.compile(r"\b[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\dZ")


@dataclass(frozen=True, slots=True)
class TextTable:
    """A table whose cells are already formatted, so that the terminal and a page can both show it."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def local(time: Instant) -> datetime:
    return datetime.fromtimestamp(time, UTC).astimezone()


def clock(time: Instant | None, now: Instant) -> str:
    """A time of day, with as much of the date as it takes to tell it from today."""
    if time is None:
        return "-"
    moment, today = local(time), local(now)
    if moment.date() == today.date():
        return f"{moment:%H:%M}"
    return f"{moment:%b %d %H:%M}" if abs(time - now) < 180 * DAY else f"{moment:%Y-%m-%d %H:%M}"


def span(seconds: float) -> str:
    """A duration, such as "45 min" or "2.5 days"."""
    for name, unit, least in (("days", DAY, 2), ("h", HOUR, 1.5), ("min", MINUTE, 1.5)):
        if seconds >= least * unit:
            return f"{seconds / unit:,.{int(unit > MINUTE)}f} {name}"
    return f"{max(seconds, 0):.0f} s"


def hours(value: float) -> str:
    """A wait that is given in hours, such as "0.25 h" or "3.5 h"."""
    return f"{value:.2f} h" if value < 1 else f"{value:.1f} h"


def ago(time: Instant | None, now: Instant) -> str:
    return "never" if time is None else f"{span(now - time)} ago"


def sentence(text: str, now: Instant) -> str:
    """A stored message made fit to show: its ISO times become local, and control characters go."""

    def shown(match: re.Match[str]) -> str:
        try:
            return clock(datetime.fromisoformat(match[0]).timestamp(), now)
        except ValueError:
            return match[0]

    return printable(_ISO.sub(shown, text))
