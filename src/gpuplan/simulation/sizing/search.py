"""Which clusters a sweep tries: a first set at once, and then one at a time towards each policy's answer.

Each policy is first replayed with every node group at 0.5, 0.65, 0.8, 1, 1.25, 1.5 and 2 times today's count,
after growth. If all miss the targets, the largest is doubled, at most twice. If all pass, the smallest is
halved until one misses. The gap between the last miss and the first pass is then halved until it is one node.
The groups grow and shrink together, so this finds a size, and not the cheapest mix.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

from gpuplan.config.settings import Settings
from gpuplan.model.eligibility import ROUNDING
from gpuplan.model.errors import InputError
from gpuplan.simulation.sizing.assumptions import AS_RECORDED
from gpuplan.simulation.sizing.growth import Growth
from gpuplan.simulation.sizing.result import Bracket, bracket
from gpuplan.simulation.sizing.trials import (
    BASELINE,
    CHECKPOINTED,
    PLANNER,
    SizingOption,
    SizingTrial,
    parse_share,
)

DEFAULT_SCALES = (0.5, 0.65, 0.8, 1, 1.25, 1.5, 2)
MOST_DOUBLINGS = 2
MOST_REPLAYS = 500
_COUNTS = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")

Cluster: TypeAlias = Mapping[str, int]


def sweep_options(
    settings: Settings,
    nodes: Sequence[str] = (),
    served: str | None = None,
    growth: Growth = AS_RECORDED.growth,
) -> list[SizingOption]:
    """From the text of `--nodes` and `--served`. The baseline reserves the peak, so it has no aim to vary."""
    if served is not None and not settings.services:
        raise InputError("--served: there is no service to apply it to. Leave it out.")
    aims = [None] if served is None else sorted({parse_share("--served", aim) for aim in served.split(",")})
    clusters = _named_clusters(settings, nodes) if nodes else _scaled_clusters(settings, growth)
    _require_few(len(clusters) * (len(aims) + 1))
    planned = [SizingOption(PLANNER, cluster, aim) for cluster in clusters for aim in aims]
    return planned + [SizingOption(BASELINE, cluster) for cluster in clusters]


@dataclass(frozen=True, slots=True)
class SizeSearch:
    """Chooses each round of options from the trials so far.

    To `refine` is to halve the gap between the last miss and the first pass, until it is one node. The
    search may `go_lower` than the `first` options when all of them pass, and `go_higher` when none does.
    """

    first: Sequence[SizingOption]
    refine: bool = False
    go_lower: bool = False
    go_higher: bool = False
    with_checkpoints: bool = False

    def next_round(self, trials: Sequence[SizingTrial]) -> list[SizingOption]:
        """Empty when the search is over."""
        options = [] if trials else list(self.first)
        for policy, cluster in self._wanted(trials):
            aims = [None] if policy == BASELINE else [o.served for o in self.first if o.policy == PLANNER]
            for option in (SizingOption(policy, cluster, aim) for aim in aims):
                if option not in options and not any(
                    t.policy == policy and t.nodes == cluster for t in trials
                ):
                    options.append(option)
        return options

    def _wanted(self, trials: Sequence[SizingTrial]) -> Iterator[tuple[str, Cluster]]:
        # The two ends of the range: the size for every period, and the size for the easiest.
        for policy, of_periods in product((PLANNER, BASELINE), (all, any)) if trials else ():
            if cluster := self._closer(bracket(trials, policy, of_periods)):
                yield policy, cluster
        if not self.with_checkpoints:
            return
        # Checkpointing bisects the first clusters too, as replaying them all would double the time.
        found = bracket(trials, CHECKPOINTED)
        if untried := self._undecided(trials, found):
            yield CHECKPOINTED, untried[len(untried) // 2]
        elif cluster := self._closer(found):
            yield CHECKPOINTED, cluster
        elif (planned := bracket(trials, PLANNER)).best and not self._closer(planned):
            yield CHECKPOINTED, planned.best.nodes

    def _undecided(self, trials: Sequence[SizingTrial], found: Bracket) -> list[Cluster]:
        """The first clusters that could still be the answer with checkpoints, cheapest first."""
        first = [option.nodes for option in self.first if option.policy == BASELINE]
        if not trials:
            return list(first)
        tried = [trial for trial in trials if trial.policy == CHECKPOINTED]
        return [
            trial.nodes
            for trial in sorted(trials, key=lambda trial: trial.cheapness)
            if trial.policy == BASELINE
            and trial.nodes in first
            and not any(other.contains(trial) and not _passes(other, tried) for other in tried)
            and not (found.best and trial.cheapness[:2] >= found.best.cheapness[:2])
        ]

    def _closer(self, found: Bracket) -> Cluster | None:
        """The next cluster to try, if the answer is not yet known to a node."""
        best, miss = found.best, found.miss
        if best and miss:
            return _halfway(miss.nodes, best.nodes) if self.refine and found.gap > 1 else None
        if best:
            halved = {group: max(1, count // 2) for group, count in best.nodes.items()}
            return halved if self.go_lower and halved != best.nodes else None
        most = max(sum(option.nodes.values()) for option in self.first) * 2**MOST_DOUBLINGS
        if miss and self.go_higher and sum(miss.nodes.values()) < most:
            return {group: 2 * count for group, count in miss.nodes.items()}
        return None


def _passes(trial: SizingTrial, tried: Sequence[SizingTrial]) -> bool:
    """Whether its cluster meets the targets with any aim."""
    return any(other.nodes == trial.nodes and not other.misses for other in tried)


def _halfway(smaller: Cluster, larger: Cluster) -> Cluster:
    """Each group gets half of what it lacks, and every other odd node is rounded up."""
    halfway, lacking = {}, 0
    for group, count in smaller.items():
        before, lacking = lacking, lacking + larger[group] - count
        halfway[group] = count + lacking // 2 - before // 2
    return halfway


def _scaled_clusters(settings: Settings, growth: Growth) -> list[dict[str, int]]:
    """Rounded away from the grown size, so that a cluster of one or two nodes has neighbours too."""
    grown = {g.name: g.count * growth.of_pool(settings, g.pool) for g in settings.nodes}
    scaled = (
        tuple(
            (group, max(1, math.floor(count * x + ROUNDING) if x < 1 else math.ceil(count * x - ROUNDING)))
            for group, count in grown.items()
        )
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
