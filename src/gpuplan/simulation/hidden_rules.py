"""The limits on users, and the chains of jobs, that a history's real start times point to.

A crowded cluster also starts a job just as its user's previous one ends, since that frees the GPUs. So the
evidence is a job that was passed over: it waited while the cluster had room, or while a later job that was no
easier to place started. A limit explains that if the user had their most jobs, or GPUs, running at the time.

One user must show a rule on three occasions, and a limit that several users show is taken to be everybody's.
A limit cannot be found if it never held a job back, applies to one queue only, or changed within the period.
If all of a user's jobs have one size, a limit on GPUs may be taken for one on jobs.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpuplan.config.replay import Chain, ReplaySettings, UserLimit
from gpuplan.model.units import Floats, Ints
from gpuplan.simulation.case import Case
from gpuplan.simulation.timeline import Level, Mask, Timeline
from gpuplan.simulation.user_rules import Unit

# A rule must have let a job start on this many occasions. Once one user's has, another's needs fewer.
LEAST_OCCASIONS, FEWER_OCCASIONS = 3, 2
# The share of a user's passed-over jobs that a limit must explain: before chains are tried, and after.
CLEAR_SHARE, LEAST_SHARE = 0.9, 0.6
# The share of a user's starts that may exceed their limit, as when an operator lifted it for a while.
EXCEPTIONS = 0.02
MOST_JOBS_EXAMINED, MOMENTS_EXAMINED = 200, 16

_KEYS: dict[Unit, str] = {"job": "max_jobs", "GPU": "max_gpus"}


@dataclass(frozen=True, slots=True)
class FoundLimit:
    """A limit of one user. `handovers` jobs started up to it, each just as another of theirs ended."""

    user: str
    most: int
    unit: Unit
    handovers: int


@dataclass(frozen=True, slots=True)
class FoundChain:
    """A chain of one user. `handovers` of its `jobs` started just as the one before ended."""

    user: str
    chain: Chain
    jobs: int
    handovers: int


@dataclass(frozen=True, slots=True)
class FoundRules:
    """What the history points to, and the case's `replay` section with all of that added."""

    limits: Sequence[FoundLimit]
    chains: Sequence[FoundChain]
    section: ReplaySettings


def find_rules(case: Case) -> FoundRules:
    """Only simulating them tells whether they matter, and only the site can tell whether they are true."""
    timeline, stated = Timeline(case), case.settings.replay
    openings = _Openings(case, timeline)
    users = [_User(name, own, timeline, openings) for name, own in timeline.by_user.items()]
    users = [user for user in users if user.handed_over.any()]
    found = [user.rules(LEAST_OCCASIONS) for user in users]
    if any(limits or chains for limits, chains in found):
        shown = [{*user.candidates(), *limits} for user, (limits, _) in zip(users, found, strict=True)]
        common = _most_shared([limit for limits in shown for limit in limits])
        found = [user.rules(FEWER_OCCASIONS, common) for user in users]
    limits = [limit for limits, _ in found for limit in limits if not _is_stated(limit, stated)]
    chains = [chain for _, chains in found for chain in chains]
    section = ReplaySettings(
        limits=_entries(limits, stated, timeline), chains=_all_chains(stated.chains, chains)
    )
    return FoundRules(limits, chains, section)


def _most_shared(limits: Sequence[FoundLimit]) -> dict[Unit, int]:
    """For each unit, the limit that most users have, if two do. The more widely shared comes first."""
    shared = dict[Unit, int]()
    counts = Counter((limit.unit, limit.most) for limit in limits)
    for (unit, most), users in sorted(counts.items(), key=lambda each: (each[1], each[0]), reverse=True):
        if users > 1:
            shared.setdefault(unit, most)
    return shared


class _Openings:
    """The moments at which a job was passed over."""

    def __init__(self, case: Case, timeline: Timeline) -> None:
        self._timeline = t = timeline
        self._pools = t.jobs["pool"].fillna("").to_numpy()
        self._pool_numbers = pd.factorize(self._pools)[0]
        self._priorities = t.jobs["priority"].to_numpy()
        self._lengths = t.jobs["limit_seconds"].fillna(t.jobs["run_seconds"]).to_numpy()
        self._capacity = Counter[str]()
        for group in case.settings.nodes:
            self._capacity.update(dict.fromkeys(("", group.pool), group.count * group.gpus))
        for service in case.settings.services:
            self._capacity.subtract(dict.fromkeys(("", service.pool), service.max_gpus))
        self._node_gpus = max(group.gpus for group in case.settings.nodes)
        self._used, self._nodes_used = {}, {}
        for pool in set(self._pools):
            there = np.isin(self._pools, ("", pool)) | (not pool)
            spans = t.start[there], t.end[there] + t.lag
            self._used[pool] = Level(*spans, t.gpus[there])
            self._nodes_used[pool] = Level(*spans, -(-t.gpus[there] // self._node_gpus))
        self._queued = {
            int(size): Level(t.ready[same], t.start[same], t.gpus[same])
            for size in np.unique(t.gpus)
            for same in [(t.gpus == size) & t.waited]
        }

    def of(self, job: int) -> Floats:
        t = self._timeline
        first, last = t.ready[job] + t.lag, t.waited_until[job] - t.lag
        if self._was_in_line(job, first):
            return np.empty(0)
        return np.concatenate([self._overtaken(job, first, last), self._with_room(job, first, last)])

    def _was_in_line(self, job: int, first: float) -> bool:
        """Whether strict order explains its wait: a larger job was ahead of it, and no job passed it."""
        t = self._timeline
        others = slice(*np.searchsorted(t.start, [first, t.start[job]]))
        is_earlier = t.submitted[others] <= t.submitted[job]
        return bool(is_earlier.all() and (t.gpus[others] > t.gpus[job]).any())

    def _overtaken(self, job: int, first: float, last: float) -> Floats:
        """Backfill lets a shorter job pass, and first fit a smaller one, so neither counts."""
        t = self._timeline
        others = slice(*np.searchsorted(t.start, [first, last]))
        is_later = t.submitted[others] > t.submitted[job]
        is_no_easier = (t.gpus[others] >= t.gpus[job]) & (self._lengths[others] >= self._lengths[job])
        is_peer = self._pool_numbers[others] == self._pool_numbers[job]
        is_peer &= self._priorities[others] <= self._priorities[job]
        return np.asarray(t.start[others][is_later & is_no_easier & is_peer])

    def _with_room(self, job: int, first: float, last: float) -> Floats:
        """Idle GPUs may be kept for the largest job in the queue, so it takes twice that job's size.

        They may be scattered too, so a node must have room even if the running jobs are spread evenly.
        """
        times, pool = np.linspace(first, last, MOMENTS_EXAMINED), self._pools[job]
        largest = np.max([size * (queued.at(times) > 0) for size, queued in self._queued.items()], axis=0)
        idle = self._capacity[pool] - self._used[pool].at(times)
        piece, nodes = min(self._timeline.gpus[job], self._node_gpus), self._capacity[pool] / self._node_gpus
        is_in_one_piece = (idle > nodes * (piece - 1)) | (self._nodes_used[pool].at(times) < nodes)
        return np.asarray(times[(idle >= 2 * largest - 1) & is_in_one_piece])


@dataclass(frozen=True, slots=True, eq=False)
class _Ceiling:
    """A limit that a user's runs kept to, the jobs whose waits it explains, and the starts that it let go."""

    limit: FoundLimit
    explains: frozenset[int]
    occasions: int


class _User:
    """The evidence in one user's jobs. A job is known by its index in the timeline."""

    def __init__(self, name: str, own: Ints, timeline: Timeline, openings: _Openings) -> None:
        self._name, self._own, self._timeline, self._openings = name, own, timeline, openings
        self.handed_over = timeline.previous_jobs(own) >= 0
        waited = own[timeline.waited[own] & self.handed_over.any()]
        examined = waited[:: max(-(-len(waited) // MOST_JOBS_EXAMINED), 1)].tolist()
        self._passed_over = {job: times for job in examined if len(times := openings.of(job))}
        self._levels = {unit: timeline.levels(own, unit) for unit in _KEYS}
        self._ceilings = [self._own_ceiling(unit) for unit in _KEYS]

    def candidates(self) -> list[FoundLimit]:
        enough = max(LEAST_SHARE * len(self._passed_over), 1)
        return [ceiling.limit for ceiling in self._ceilings if len(ceiling.explains) >= enough]

    def rules(
        self, least: int, common: Mapping[Unit, int] | None = None
    ) -> tuple[list[FoundLimit], list[FoundChain]]:
        """The simplest rules that explain the passed-over jobs, and let one go on `least` occasions.

        The limits that are `common` to other users are tried first, then the user's own, and then chains.
        """
        passed_over = set(self._passed_over)
        shared = [self._ceiling(most, u) for u, most in (common or {}).items() if self._usual(u) <= most]
        for ceilings, occasions in ((shared, 1), (self._ceilings, least)):
            if chosen := _explaining(ceilings, passed_over, CLEAR_SHARE, occasions):
                return [ceiling.limit for ceiling in chosen], []
        chains = list(self._chains())
        followers = {job for members, _ in chains for job in members[1:].tolist()}
        chosen = _explaining([*shared, *self._ceilings], passed_over - followers, LEAST_SHARE, least)
        left = passed_over.difference(*(ceiling.explains for ceiling in chosen))
        needed = [chain for members, chain in chains if not chosen or left.intersection(members[1:])]
        if len(left & followers) < least:
            chosen, needed = _explaining([*shared, *self._ceilings], passed_over, LEAST_SHARE, least), []
        return [ceiling.limit for ceiling in chosen], needed

    def _usual(self, unit: Unit) -> int:
        """The level that the user exceeded only by exception."""
        return int(np.quantile(self._levels[unit], 1 - EXCEPTIONS, method="higher"))

    def _own_ceiling(self, unit: Unit) -> _Ceiling:
        peak, usual = (
            self._ceiling(max(int(n), 1), unit) for n in (self._levels[unit].max(), self._usual(unit))
        )
        return usual if CLEAR_SHARE * len(usual.explains) > len(peak.explains) else peak

    def _ceiling(self, most: int, unit: Unit) -> _Ceiling:
        t, own = self._timeline, self._own
        amounts = t.amounts(unit)
        held = Level(t.start[own], t.end[own] + t.lag, amounts[own])
        explains = frozenset(
            job
            for job, times in self._passed_over.items()
            if np.mean(held.at(times) + amounts[job] > most) >= CLEAR_SHARE
        )
        was_full = held.at(t.start[own] - t.lag) + amounts[own] > most
        starts = t.start[own[self.handed_over & was_full]]
        occasions = int((np.diff(starts, prepend=-np.inf) > t.lag).sum())
        return _Ceiling(FoundLimit(self._name, most, unit, len(starts)), explains, occasions)

    def _chains(self) -> Iterator[tuple[Ints, FoundChain]]:
        """All the jobs of one name if they ran in turn, and then any that were submitted in a row and did."""
        t, found = self._timeline, list[tuple[Ints, Chain]]()
        own = self._own[np.argsort(t.submitted[self._own], kind="stable")]
        for name, places in pd.Series(own).groupby(t.names[own]).indices.items():
            members = own[places]
            if name and self._in_turn(members).all() and self._is_chain(members):
                found.append((members, Chain(user=self._name, name=str(name))))
        own = own[~np.isin(own, [job for members, _ in found for job in members])]
        was_queued = t.submitted[own[1:]] < t.end[own[:-1]]
        for members in np.split(own, np.flatnonzero(~(self._in_turn(own) & was_queued)) + 1):
            if self._is_chain(members):
                found.append((members, Chain(jobs=tuple(t.ids[members]))))
        for members, chain in found:
            yield members, FoundChain(self._name, chain, len(members), int(self._handovers(members).sum()))

    def _in_turn(self, members: Ints) -> Mask:
        t = self._timeline
        return np.asarray(t.start[members[1:]] >= t.end[members[:-1]] - t.rounding)

    def _handovers(self, members: Ints) -> Mask:
        t = self._timeline
        return np.asarray(t.waited[members[1:]] & (t.start[members[1:]] <= t.end[members[:-1]] + t.lag))

    def _is_chain(self, members: Ints) -> bool:
        """Whether jobs that ran in turn were made to: half of those that waited were handed over to."""
        t, handed = self._timeline, members[1:][self._handovers(members)]
        if 2 * len(handed) < t.waited[members[1:]].sum():
            return False
        return any(len(self._openings.of(job)) for job in handed[:MOST_JOBS_EXAMINED])


def _explaining(ceilings: Sequence[_Ceiling], jobs: set[int], share: float, least: int) -> list[_Ceiling]:
    """The ceiling that explains most of the jobs, and one in the other unit if it explains several more.

    There are none unless they explain that share of the jobs.
    """
    chosen, left = dict[Unit, _Ceiling](), set(jobs)
    for ceiling in sorted(ceilings, key=lambda each: -len(each.explains & jobs)):
        is_telling = len(ceiling.explains & left) >= (LEAST_OCCASIONS if chosen else least)
        if is_telling and ceiling.occasions >= least and ceiling.limit.unit not in chosen:
            chosen[ceiling.limit.unit] = ceiling
            left -= ceiling.explains
    return list(chosen.values()) if len(jobs) - len(left) >= share * len(jobs) else []


def _is_stated(limit: FoundLimit, stated: ReplaySettings) -> bool:
    return bool(getattr(stated.limit_of(limit.user), _KEYS[limit.unit]) == limit.most)


def _entries(
    found: Sequence[FoundLimit], stated: ReplaySettings, timeline: Timeline
) -> tuple[UserLimit, ...]:
    """A limit that several users show, and that few exceed, is taken to be everybody's."""
    default = next((limit for limit in stated.limits if limit.user is None), UserLimit())
    named = {limit.user: limit for limit in stated.limits if limit.user}
    changes: dict[str, dict[str, int | None]] = {}
    shared = _most_shared(found)
    for unit, key in _KEYS.items():
        own = {limit.user: limit.most for limit in found if limit.unit == unit}
        if (most := shared.get(unit)) and getattr(default, key) is None:
            others = ((u, jobs) for u, jobs in timeline.by_user.items() if u not in own and u not in named)
            above = [user for user, jobs in others if timeline.levels(jobs, unit).max() > most]
            if 2 * len(above) <= list(own.values()).count(most):
                default = default.model_copy(update={key: most})
                for user in above:
                    changes.setdefault(user, {})[key] = None
        for user in own:
            changes.setdefault(user, {})[key] = own[user]
    for user, change in changes.items():
        entry = named.get(user, default).model_copy(update=change)
        if entry != default:
            named[user] = entry.model_copy(update={"user": user})
    return (*([default] if default != UserLimit() else []), *(named[user] for user in sorted(named)))


def _all_chains(stated: Sequence[Chain], found: Sequence[FoundChain]) -> tuple[Chain, ...]:
    taken = {job for chain in stated for job in chain.jobs}
    new = (each.chain for each in found if taken.isdisjoint(each.chain.jobs))
    return tuple(dict.fromkeys([*stated, *new]))
