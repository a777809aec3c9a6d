"""Calendar months in a time zone, named like 2026-03."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from gpuplan.model.units import Instant


def month_of(time: Instant, zone: str) -> str:
    return f"{datetime.fromtimestamp(time, ZoneInfo(zone)):%Y-%m}"


def month_bounds(month: str, zone: str) -> tuple[Instant, Instant]:
    first = datetime.fromisoformat(f"{month}-01").replace(tzinfo=ZoneInfo(zone))
    return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()
