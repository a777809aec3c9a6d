"""Units and array types. Time is seconds since the Unix epoch everywhere but in tables and files."""

from datetime import UTC, datetime
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Instant: TypeAlias = float
Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]

MINUTE = 60.0
HOUR = 60 * MINUTE
DAY = 24 * HOUR
WEEK = 7 * DAY


def iso(time: Instant) -> str:
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")
