"""How the services are doing right now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuplan.clusters.prometheus.client import Client
from gpuplan.clusters.prometheus.queries import Queries, together
from gpuplan.config.services import ServiceSettings
from gpuplan.domain.errors import InputError
from gpuplan.domain.snapshot import Reading
from gpuplan.domain.units import Instant


@dataclass(frozen=True, slots=True)
class Pulse:
    """The demand of a service in `blind` is missing or stale, so it must lend nothing more."""

    saturated: frozenset[str] = frozenset()
    readings: Mapping[str, Reading] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    blind: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Signs:
    demand: float | None
    waiting: float | None
    first_token: float | None
    fault: str | None = None

    def strain(self, service: ServiceSettings, held: int | None) -> str | None:
        """Why it is saturated, in words that stay the same from one poll to the next."""
        limits = service.metrics
        if (self.waiting or 0) > limits.max_waiting:
            return f"more than {limits.max_waiting:g} requests wait at each replica"
        if (self.first_token or 0) > limits.max_first_token_seconds:
            return f"first tokens take over {limits.max_first_token_seconds:g} s"
        if held is not None and round(self.demand or 0, 6) > held:
            return "it wants more GPUs than it holds"
        return None


def signs_of(client: Client, services: Sequence[Queries], now: Instant) -> list[Signs]:
    """One request for all, and one more for each query of the user's own, whose faults stay its own."""
    parts: dict[str, str] = {}
    for n, queries in enumerate(services):
        parts |= {f"waiting{n}": queries.waiting(), f"first{n}": queries.first_token()}
        if not queries.service.metrics.query:
            parts[f"demand{n}"] = queries.demand()
    replies = client.at(together(parts), now) if parts else []
    found = {series.labels["part"]: value for series in replies for value in series.values.values()}
    signs = []
    for n, queries in enumerate(services):
        demand, fault = found.get(f"demand{n}"), None
        if queries.service.metrics.query:
            try:
                demand = next((v for s in client.at(queries.demand(), now) for v in s.values.values()), None)
            except InputError as error:
                fault = str(error)
        known = demand if demand is not None and demand >= 0 else None
        signs.append(Signs(known, found.get(f"waiting{n}"), found.get(f"first{n}"), fault))
    return signs
