"""The kinds of value that keys have in several sections: names, shares, time zones and countries."""

from difflib import get_close_matches
from typing import Annotated, Any
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field

_NOT_A_SHARE = "must be a percentage such as 99.5%, or a number from 0 to 1"


def _from_percent(given: Any) -> Any:
    if not (isinstance(given, str) and given.strip().endswith("%")):
        return given
    try:
        return float(given.strip().removesuffix("%")) / 100
    except ValueError:
        raise ValueError(_NOT_A_SHARE) from None


def _check_share(share: float) -> float:
    if not 0 <= share <= 1:
        raise ValueError(_NOT_A_SHARE)
    return share


def zone_name(typed: str) -> str:
    """The IANA name of a time zone that was typed in any letter case. The error suggests the nearest."""
    if typed.upper() == "UTC":
        return "UTC"
    zones = {zone.lower(): zone for zone in sorted(available_timezones())}
    if typed.lower() in zones:
        return zones[typed.lower()]
    cities = {zone.rpartition("/")[2]: zone for zone in zones}
    near = get_close_matches(typed.lower().rpartition("/")[2], cities, n=1, cutoff=0.8)
    fix = f"Is it {zones[cities[near[0]]]}?" if near else "Write it like Europe/Berlin or UTC."
    raise ValueError(f"is not a time zone. {fix}")


def _check_country(code: str) -> str:
    import holidays  # Slow to import, and most settings name no country.

    country, _, region = code.upper().partition("-")
    try:
        known = len(country) in (2, 3) and holidays.country_holidays(country, region or None) is not None
    except NotImplementedError:
        known = False
    if not known:
        raise ValueError("must be a country's ISO code, such as DE, or a region's, such as US-CA")
    return code.upper()


Name = Annotated[str, Field(min_length=1)]
Share = Annotated[float, BeforeValidator(_from_percent), AfterValidator(_check_share)]
Zone = Annotated[str, AfterValidator(zone_name)]
Country = Annotated[str, AfterValidator(_check_country)]
