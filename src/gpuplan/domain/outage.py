"""Nodes' time out of service, unforeseen or announced."""

from dataclasses import dataclass

from gpuplan.domain.units import Instant


@dataclass(frozen=True, slots=True)
class Outage:
    node: str
    start: Instant
    end: Instant


@dataclass(frozen=True, slots=True)
class Maintenance:
    name: str
    start: Instant
    end: Instant
    nodes: tuple[str, ...]

    def overlaps(self, start: Instant, end: Instant) -> bool:
        return start < self.end and self.start <= end
