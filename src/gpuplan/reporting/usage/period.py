"""The period of a report, on the calendar of its time zone."""

import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

from gpuplan.domain.errors import InputError
from gpuplan.domain.units import Instant

FIRST_YEAR, LAST_YEAR = 2000, 2200


def read_period(
    start: str | None, until: str | None, month: str | None, zone: str
) -> tuple[Instant | None, Instant | None]:
    if zone != "UTC" and zone not in available_timezones():
        raise InputError(f"--time-zone: '{zone}' is no time zone. Name an IANA one, such as Europe/Berlin.")
    if month is None:
        return _time("--from", start, zone), _time("--until", until, zone)
    if start or until:
        raise InputError("--month is a whole period. Leave out --from and --until, or --month.")
    if not re.fullmatch(r"2[01][0-9][0-9]-(0[1-9]|1[0-2])", month):
        raise InputError(f"--month: '{month}' is not a month. Write it like 2026-03.")
    return _month_bounds(month, zone)


def month_of(start: Instant, end: Instant, zone: str) -> str | None:
    """Its name, if the period is exactly one month."""
    month = f"{local(start, zone):%Y-%m}"
    return month if _month_bounds(month, zone) == (start, end) else None


def local(time: Instant, zone: str) -> datetime:
    return datetime.fromtimestamp(time, ZoneInfo(zone))


def _month_bounds(month: str, zone: str) -> tuple[Instant, Instant]:
    first = datetime.fromisoformat(f"{month}-01").replace(tzinfo=ZoneInfo(zone))
    return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()


def _time(option: str, text: str | None, zone: str) -> Instant | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option}: '{text}' is no time. Write 2026-03-01 or 2026-03-01T09:00Z.") from None
    if not FIRST_YEAR <= time.year < LAST_YEAR:
        raise InputError(f"{option}: '{text}' is out of range. Give a year from {FIRST_YEAR} to {LAST_YEAR}.")
    if time.tzinfo is None:
        time = time.replace(tzinfo=ZoneInfo(zone))
        if time.utcoffset() != time.replace(fold=1).utcoffset():
            raise InputError(
                f"{option}: the clocks in {zone} change at '{text}'. Add an offset, like +01:00."
            )
    return time.timestamp()
