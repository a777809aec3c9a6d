"""What a size sweep tries, the targets that it holds each trial to, and what it finds."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from gpuplan.config.documents import validate
from gpuplan.config.settings import Settings
from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant

DEFAULT_SCALES = (0.5, 0.65, 0.8, 1, 1.25, 1.5, 2)
MOST_REPLAYS = 500
_COUNTS = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")

PLANNER, BASELINE = "fast", "first-fit"
TITLES = {PLANNER: "gpuplan", BASELINE: "First fit, peak reserved"}


@dataclass(frozen=True, slots=True)
class SizingOption:
    """One cluster and policy to try.

    `nodes` are counts by group. `served`, if given, is what the planner aims at for every service.
    """

    policy: str
    nodes: Mapping[str, int]
    served: float | None = None

    def applied_to(self, settings: Settings) -> Settings:
        aim = {} if self.served is None else {"served": self.served}
        changes = {
            "nodes": [group.model_copy(update={"count": self.nodes[group.name]}) for group in settings.nodes],
            "services": [service.model_copy(update=aim) for service in settings.services],
        }
        return validate(type(settings), dict(settings) | changes, source="not a valid cluster")


def sweep_options(
    settings: Settings, nodes: Sequence[str] = (), served: str | None = None
) -> list[SizingOption]:
    """From the text of `--nodes` and `--served`. The baseline reserves the peak, so it has no aim to vary."""
    if served is not None and not settings.services:
        raise InputError("--served: there is no service to apply it to. Leave it out.")
    aims = [None] if served is None else sorted({_parse_share("--served", aim) for aim in served.split(",")})
    clusters = _named_clusters(settings, nodes) if nodes else _scaled_clusters(settings)
    _require_few(len(clusters) * (len(aims) + 1))
    planned = [SizingOption(PLANNER, cluster, aim) for cluster in clusters for aim in aims]
    return planned + [SizingOption(BASELINE, cluster) for cluster in clusters]


def unmet_limits(settings: Settings, unmet: str | None = None) -> dict[str, float]:
    """By service, from the text of `--unmet`. They follow `served` as configured, never as it is swept."""
    given = None if unmet is None else _parse_share("--unmet", unmet)
    return {s.name: round(1 - s.served, 12) if given is None else given for s in settings.services}


def _parse_share(flag: str, text: str) -> float:
    """The sign is required, as a bare 0.5 could mean a half or half a percent."""
    with suppress(ValueError):
        if text.strip().endswith("%") and 0 <= (percent := float(text.strip()[:-1])) <= 100:
            return round(percent / 100, 12)
    raise InputError(f"{flag}: '{text}' is not a percentage. Give 0% to 100%, with the % sign.")


def _scaled_clusters(settings: Settings) -> list[dict[str, int]]:
    """Rounded away from today's size, so that a cluster of one or two nodes has neighbours too."""
    scaled = (
        tuple((g.name, max(1, (math.floor if x < 1 else math.ceil)(g.count * x))) for g in settings.nodes)
        for x in DEFAULT_SCALES
    )
    return [dict(cluster) for cluster in dict.fromkeys(scaled)]


def _named_clusters(settings: Settings, nodes: Sequence[str]) -> list[dict[str, int]]:
    today = {group.name: group.count for group in settings.nodes}
    given: dict[str, set[int]] = {}
    for text in nodes:
        group, _, counts = text.rpartition("=")
        group = group or (settings.nodes[0].name if len(today) == 1 else "")
        if group not in today:
            raise InputError(
                f"--nodes: '{text}' names no node group. Write it like {settings.nodes[0].name}=4,6,8, "
                f"with one of {', '.join(today)}."
            )
        given.setdefault(group, set()).update(*map(_parse_counts, counts.split(",")))
    choices = [sorted(given.get(group, [count])) for group, count in today.items()]
    _require_few(2 * math.prod(map(len, choices)))
    return [dict(zip(today, cluster, strict=True)) for cluster in product(*choices)]


def _parse_counts(text: str) -> range:
    found = _COUNTS.fullmatch(text.strip())
    counts = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not counts or 0 in counts:
        raise InputError(f"--nodes: '{text}' is not a count of 1 to 9999 nodes. Write it like 4,6,8 or 4-8.")
    return counts


def _require_few(replays: int) -> None:
    if replays > MOST_REPLAYS:
        raise InputError(
            f"that is over {MOST_REPLAYS} replays. Give --nodes and --served a few values, then narrow down."
        )


@dataclass(frozen=True, slots=True)
class SizingTargets:
    """The upper limits that a trial must keep. Unmet demand is a share, by service."""

    mean_wait_hours: float | None
    p99_wait_hours: float | None
    unmet_demand: Mapping[str, float]


@dataclass(frozen=True, slots=True)
class TrialMetrics:
    """What one trial measured.

    The waits include those still to come for the jobs `waiting_at_end`, unless they are `stranded`.
    """

    mean_wait_hours: float
    p99_wait_hours: float
    unmet_demand: Mapping[str, float]
    utilization: float
    waiting_at_end: int
    stranded: int

    @property
    def worst_unmet(self) -> float:
        return max(self.unmet_demand.values(), default=0.0)


@dataclass(frozen=True, slots=True)
class SizingTrial:
    """One option, its cost, and the targets that it missed.

    Nothing is `measured` on a cluster that cannot hold a job or a service. `misses` then says which.
    """

    policy: str
    nodes: Mapping[str, int]
    served: float | None
    gpus: int
    cost: float
    measured: TrialMetrics | None = None
    misses: tuple[str, ...] = ()

    def contains(self, other: "SizingTrial") -> bool:
        return all(count >= other.nodes[group] for group, count in self.nodes.items())


@dataclass(frozen=True, slots=True)
class SizingResult:
    """All the trials of a sweep."""

    start: Instant
    end: Instant
    cost_unit: str
    targets: SizingTargets
    trials: Sequence[SizingTrial]
    notes: Sequence[str] = ()

    def of(self, policy: str) -> list[SizingTrial]:
        """Cheapest first, and on one cluster the highest aim first."""
        own = (trial for trial in self.trials if trial.policy == policy)
        return sorted(own, key=lambda trial: (trial.cost, trial.gpus, -(trial.served or 0)))

    def smallest(self, policy: str) -> SizingTrial | None:
        return next((trial for trial in self.of(policy) if not trial.misses), None)
