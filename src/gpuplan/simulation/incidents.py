"""Node failures and demand spikes, added to a case. No policy is told of one before it happens."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pandas as pd

from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import to_instants
from gpuplan.model.cluster import Outage
from gpuplan.model.errors import InputError
from gpuplan.model.services import DemandSample
from gpuplan.model.units import DAY, HOUR, Instant, iso
from gpuplan.simulation.case import Case
from gpuplan.simulation.flags import parse_duration, parse_time

FAILURE = "NODE,TIME,DURATION"
SPIKE = "SERVICE,TIME,DURATION,FACTOR"
LARGEST_FACTOR = 1000
YEAR = 365 * DAY


@dataclass(frozen=True, slots=True)
class RandomFailures:
    """Nodes that fail independently, `per_node_year` times in a year of being up.

    A node's failures depend only on its name, the period and the seed. So every policy meets the same ones,
    and a larger cluster has all those of a smaller one. Real repair times vary widely, and real faults can
    strike several servers at once. Neither is modelled.
    """

    per_node_year: float
    repair_hours: float
    seed: int = 0

    @property
    def share_down(self) -> float:
        """Of a node's time, in the long run."""
        down = self.per_node_year * self.repair_hours * HOUR
        return down / (YEAR + down)

    def outages(self, nodes: Iterable[str], start: Instant, end: Instant) -> tuple[Outage, ...]:
        """A node's outages depend on its name and not on the other nodes. It may be down at `start`."""
        return tuple(outage for node in nodes for outage in self._of_node(node, start, end))

    def _of_node(self, node: str, start: Instant, end: Instant) -> Iterator[Outage]:
        rng, repair = random.Random(f"{self.seed} {start:.0f} {node}"), self.repair_hours * HOUR
        up = start
        if rng.random() < self.share_down:
            up += rng.random() * repair
            yield Outage(node, start, up)
        while (down := up + rng.expovariate(self.per_node_year) * YEAR) < end:
            up = down + repair
            yield Outage(node, down, up)


def inject(case: Case, failures: Iterable[str] = (), spikes: Iterable[str] = ()) -> Case:
    """Each incident is written as `--fail` or `--spike` takes it."""
    for text in failures:
        node, time, duration = _fields("--fail", text, FAILURE, f"node-0,{iso(case.start)},2h")
        case = with_failure(case, node, *_span("--fail", case, time, duration))
    for text in spikes:
        service, time, duration, factor = _fields("--spike", text, SPIKE, f"chat,{iso(case.start)},30m,2")
        case = with_spike(case, service, *_span("--spike", case, time, duration), _factor(factor))
    return case


def with_failure(case: Case, node: str, start: Instant, end: Instant) -> Case:
    """A failure takes a node away for a time. Nodes are named after their group: `node-0`, `node-1`, ...

    Each job with a GPU there loses its unsaved work and is queued again, with its first submission time.
    Replicas there vanish, and their replacements count against the swap cap and must warm up.
    """
    if all(known.name != node for known in case.settings.cluster_nodes()):
        groups = (f"{g.name}-0" + f" to {g.name}-{g.count - 1}" * (g.count > 1) for g in case.settings.nodes)
        raise InputError(f"--fail: there is no node '{node}'. The nodes are {', '.join(groups)}.")
    note = f"Injected: {node} is down from {iso(start)} to {iso(end)}."
    return replace(case, outages=(*case.outages, Outage(node, start, end)), notes=(*case.notes, note))


def with_spike(case: Case, service: str, start: Instant, end: Instant, factor: float) -> Case:
    """A spike multiplies a service's recorded demand for a time. Spikes that overlap multiply.

    The forecasters see a spike a step late, but a saturated service sets off the surge response at once, as
    it would live. Demand above `max_gpus` is unmet under every policy. Only `perfect` foresees a spike.
    """
    if service not in (names := [known.name for known in case.settings.services]):
        known = f"Choose from {', '.join(names)}." if names else "None is configured."
        raise InputError(f"--spike: there is no service '{service}'. {known}")
    is_own = case.demand["service"] == service
    own = case.demand[is_own]
    gpus = pd.Series(own["gpus"].to_numpy(), to_instants(own["time"])).sort_index()
    # A sample holds until the next, so the spike needs one at each of its edges.
    gpus = gpus.reindex(gpus.index.union([start, end])).ffill().dropna()
    during = (start <= gpus.index) & (gpus.index < end)
    if not gpus[during].any():
        raise InputError(
            f"--spike: {service} has no demand at {iso(start)} to multiply. Choose another time."
        )
    gpus[during] *= factor
    spiked = demand_table(DemandSample(time, service, n) for time, n in zip(gpus.index, gpus, strict=True))
    demand = pd.concat([case.demand[~is_own], spiked]).sort_values("time", kind="stable", ignore_index=True)
    note = f"Injected: {factor:g} times the demand for {service}, from {iso(start)} to {iso(end)}."
    return replace(case, demand=demand, notes=(*case.notes, note))


def _fields(option: str, text: str, form: str, example: str) -> list[str]:
    fields = [field.strip() for field in text.rsplit(",", form.count(","))]
    if len(fields) <= form.count(","):
        raise InputError(f"{option}: '{text}' is not {form}. Write it like {example}.")
    return fields


def _span(option: str, case: Case, time: str, duration: str) -> tuple[Instant, Instant]:
    start, seconds = parse_time(option, time), parse_duration(option, duration)
    if not case.start <= start < case.end:
        raise InputError(f"{option}: {time} is outside the replay, {iso(case.start)} to {iso(case.end)}.")
    return start, min(start + seconds, case.end)


def _factor(text: str) -> float:
    try:
        factor = float(text)
    except ValueError:
        factor = math.nan
    if not 0 < factor <= LARGEST_FACTOR:
        raise InputError(f"--spike: the factor '{text}' must be a number above 0, up to {LARGEST_FACTOR}.")
    return factor
