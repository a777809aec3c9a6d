"""Reading the times and durations that `gpuplan replay` and `gpuplan size` take. An error names the flag."""

import re
from datetime import datetime

from gpuplan.model.errors import InputError
from gpuplan.model.units import DAY, HOUR, MINUTE, Instant


def parse_time(option: str, text: str) -> Instant:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option}: '{text}' is not a time. Write it like 2026-03-01T00:00Z.") from None
    if time.tzinfo is None:
        raise InputError(
            f"{option}: '{text}' has no time zone. Write it like {time:%Y-%m-%dT%H:%M}Z for UTC."
        )
    return time.timestamp()


def parse_duration(option: str, text: str) -> float:
    """In seconds."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([mhd])", text)
    if not found or not float(found[1]):
        raise InputError(f"{option}: '{text}' is not a duration. Write one above zero, like 30m, 2h or 1.5d.")
    return float(found[1]) * {"m": MINUTE, "h": HOUR, "d": DAY}[found[2]]
