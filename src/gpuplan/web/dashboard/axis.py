"""Time along the top or bottom of a drawing, in the server's time zone."""

import math
from dataclasses import dataclass

from gpuplan.domain.units import DAY, HOUR, Instant
from gpuplan.reporting.status_words import local

MOST_TICKS = 12


@dataclass(frozen=True, slots=True)
class Axis:
    start: Instant
    end: Instant
    left: float
    right: float

    def x(self, time: Instant) -> float:
        return round(self.left + (self.right - self.left) * (time - self.start) / (self.end - self.start), 1)

    def holds(self, time: Instant) -> bool:
        return self.start <= time <= self.end

    def ticks(self) -> list[tuple[float, str]]:
        """On round hours. Midnight bears the date."""
        length = self.end - self.start
        fitting = (hours for hours in (1, 2, 3, 6, 12) if length / (hours * HOUR) <= MOST_TICKS)
        every = next(fitting, 24)
        quarters = range(math.ceil(self.start / 900) * 900, int(self.end), 900)  # Some zones are off by one.
        moments = [m for m in map(local, quarters) if m.minute == 0 and m.hour % every == 0]
        return [
            (self.x(moment.timestamp()), f"{moment:%H:%M}" if moment.hour else f"{moment:%a %d %b}")
            for moment in moments[:: math.ceil(length / DAY / MOST_TICKS)]
        ]
