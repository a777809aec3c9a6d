"""Growth: a case with a stated multiple of its jobs' work, and of its services' demand.

New jobs are copies of the recorded ones, submitted at other times by new teams and users. The run-time
forecaster looks for a job's peers within its team, so twins are never peers, and its model is trained on only
the last of them to be submitted.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from gpuplan.config.replay import UserLimit
from gpuplan.config.services import ServiceSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import TIME_COLUMNS, to_instants, to_times
from gpuplan.model.eligibility import ROUNDING
from gpuplan.model.units import DAY, HOUR, WEEK, Instant
from gpuplan.simulation.case import Case


@dataclass(frozen=True, slots=True)
class Growth:
    """Multiples of the recorded GPU-hours of jobs and of the recorded demand. Neither is under 1."""

    jobs: float = 1.0
    demand: float = 1.0

    def of_pool(self, settings: Settings, pool: str) -> float:
        """The multiple of a pool's GPUs, if the services' peaks grow with demand and the rest with jobs."""
        gpus = sum(group.count * group.gpus for group in settings.nodes if group.pool == pool)
        peaks = min(gpus, sum(service.max_gpus for service in settings.services if service.pool == pool))
        return self.jobs + (self.demand - self.jobs) * peaks / gpus


def grown(case: Case, growth: Growth) -> Case:
    """The case with more work. The history grows with the period, and the nodes stay as they are.

    Growth means more jobs, and not larger ones: whole chains of jobs of all sizes are copied until the
    GPU-hours are exactly the multiple. A copy of team `vision`'s job belongs to `vision+1`, which has the
    same quota, share and limits. It is submitted a week and an hour earlier, or less in a short period, so
    that bursts do not coincide. A service's `min_gpus`, `max_gpus`, `swap_cap` and events grow with its
    demand.
    """
    if growth.demand != 1:
        services = tuple(_grown_service(service, growth.demand) for service in case.settings.services)
        case = replace(
            case,
            settings=case.settings.model_copy(update={"services": services}),
            demand=case.demand.assign(gpus=case.demand["gpus"] * growth.demand),
        )
    return case if growth.jobs == 1 else _with_more_jobs(case, growth.jobs - 1)


def _grown_service(service: ServiceSettings, factor: float) -> ServiceSettings:
    replica = service.replica_gpus
    band = {
        name: replica * math.ceil(getattr(service, name) * factor / replica - ROUNDING)
        for name in ("min_gpus", "max_gpus", "swap_cap")
    }
    events = tuple(event.model_copy(update={"gpus": event.gpus * factor}) for event in service.events)
    return service.model_copy(update=band | {"events": events})


def _with_more_jobs(case: Case, extra: float) -> Case:
    """The history, the jobs carried over and the period's own each grow by that share."""
    is_carried = case.runs["id"].isin(case.carried)
    earlier = case.runs[(to_instants(case.runs["submitted"]) < case.start) & ~is_carried]
    first = to_instants(earlier["submitted"]).min()
    tables, carried, settings = [case.jobs], set(case.carried), case.settings
    twins = [case.runs[["id", "submitted"]].assign(original=case.runs["id"])]
    for number, suffix in zip(range(1, math.ceil(extra - ROUNDING) + 1), _suffixes(case), strict=False):
        share = min(extra - number + 1, 1)
        parts = [
            _moved(_part(earlier, share), number, first, case.start),
            _part(case.runs[is_carried], share, done_by=case.start),
            _moved(_part(case.judged, share), number, case.start, case.end),
        ]
        originals = pd.concat(parts)
        tables.append(_renamed(originals, suffix))
        twins.append(tables[-1][["id", "submitted"]].assign(original=originals["id"]))
        carried.update(job_id + suffix for job_id in parts[1]["id"])
        settings = _with_new_owners(settings, case.settings, suffix)
    jobs = pd.concat(tables, ignore_index=True).astype(case.jobs.dtypes)
    withheld = _all_but_the_last(pd.concat(twins, ignore_index=True))
    return replace(case, settings=settings, jobs=jobs, carried=frozenset(carried), withheld=withheld)


def _all_but_the_last(twins: pd.DataFrame) -> frozenset[str]:
    """Twins share an `original`, which comes first in the table and so wins a tie."""
    latest_first = twins.sort_values("submitted", ascending=False, kind="stable")
    return frozenset(latest_first["id"][latest_first["original"].duplicated()])


def _suffixes(case: Case) -> Iterator[str]:
    """`+1`, `+2` and so on, but for any that a recorded name ends with."""
    columns = (
        case.jobs[column].dropna().astype(str) for column in ("id", "team", "user") if column in case.jobs
    )
    names = {team.name for team in case.settings.teams}.union(*columns)
    names |= {limit.user for limit in case.settings.replay.limits if limit.user}
    taken = {name[name.rfind("+") :] for name in names if "+" in name}
    return (f"+{number}" for number in count(1) if f"+{number}" not in taken)


def _part(jobs: pd.DataFrame, share: float, done_by: Instant = -math.inf) -> pd.DataFrame:
    """Whole chains of jobs of all sizes, which have exactly that share of the work still to do at `done_by`.

    Whole jobs seldom add up exactly, so their run times are stretched or shortened to make up the rest.
    """
    if share >= 1 - ROUNDING or jobs.empty:
        return jobs
    done = (done_by - to_instants(jobs["started"])).clip(lower=0).fillna(0)
    left, chains = jobs["run_seconds"] - done, _chains(jobs)
    work = (jobs["gpus"] * left).groupby(chains).sum().sort_values(ascending=False, kind="stable")
    # Going from the largest down, ever smaller ones make good what was taken too much or too little.
    chosen, owed = [], 0.0
    for chain, gpu_seconds in work.items():
        owed += share * gpu_seconds
        if 0 < gpu_seconds <= 2 * owed:
            chosen.append(chain)
            owed -= gpu_seconds
    if not (chosen := chosen or list(work.index[work > 0][-1:])):
        return jobs.iloc[:0]
    stretch = share * work.sum() / work[work.index.isin(chosen)].sum()
    changed = jobs.assign(
        run_seconds=done + left * stretch, limit_seconds=jobs["limit_seconds"] * max(stretch, 1)
    )
    return changed[chains.isin(chosen)]


def _chains(jobs: pd.DataFrame) -> "pd.Series[int]":
    """A number for each job, which it shares with those that it waits for and that wait for it."""
    places = {job_id: place for place, job_id in enumerate(jobs["id"])}
    links = [
        (place, places[before])
        for place, after in enumerate(jobs["after"].fillna(""))
        for before in after.split()
        if before in places
    ]
    ends = np.array(links, int).reshape(-1, 2).T
    graph = coo_array((np.ones(len(links)), tuple(ends)), shape=(len(jobs), len(jobs)))
    return pd.Series(connected_components(graph, directed=False)[1], jobs.index)


def _moved(jobs: pd.DataFrame, times: int, start: Instant, end: Instant) -> pd.DataFrame:
    """The jobs made earlier, so that their bursts miss the originals'. The first wrap round to the end.

    They move by just over a week or a day where there is room, which keeps the rhythm of weeks and days.
    """
    if jobs.empty:
        return jobs
    span, submitted = end - start, to_instants(jobs["submitted"])
    lag = times * (HOUR + next((unit for unit in (WEEK, DAY) if span >= 2 * unit), 0)) % span
    # A chain wraps round whole. One that is too long for that stays where it is.
    chains = submitted.groupby(_chains(jobs))
    first, last = chains.transform("min"), chains.transform("max")
    shift = np.select([first - lag >= start, last + span - lag < end], [-lag, span - lag], 0.0)
    return jobs.assign(**{column: to_times(to_instants(jobs[column]) + shift) for column in TIME_COLUMNS})


def _renamed(jobs: pd.DataFrame, suffix: str) -> pd.DataFrame:
    names = {
        "id": jobs["id"] + suffix,
        "team": jobs["team"].fillna("") + suffix,
        "after": jobs["after"].str.replace(r"(\S+)", rf"\1{suffix}", regex=True),
    }
    if "user" in jobs:
        names["user"] = jobs["user"].map(lambda user: f"{user}{suffix}", na_action="ignore")
    return jobs.assign(**names)


def _with_new_owners(settings: Settings, recorded: Settings, suffix: str) -> Settings:
    """A new team has the quota and the share of the one that it copies, and a new user the limits."""
    teams = (
        team.model_copy(update={"name": team.name + suffix, "accounts": (), "namespaces": ()})
        for team in recorded.teams
    )
    limits = [
        own.model_copy(update={"user": own.user + suffix}) for own in recorded.replay.limits if own.user
    ]
    if recorded.replay.limits:
        limits.append(UserLimit(user=suffix))  # A job of nobody has no limit, so neither has its copy.
    replay = settings.replay.model_copy(update={"limits": (*settings.replay.limits, *limits)})
    return settings.model_copy(update={"teams": (*settings.teams, *teams), "replay": replay})
