"""Times, as a replay's options take them."""

from datetime import datetime

from gpuplan.domain.errors import InputError
from gpuplan.domain.units import Instant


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
