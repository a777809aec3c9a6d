"""A node's time out of service."""

from dataclasses import dataclass

from gpuplan.domain.units import Instant


@dataclass(frozen=True, slots=True)
class Outage:
    node: str
    start: Instant
    end: Instant
