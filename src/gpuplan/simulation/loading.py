"""Opening a case: from a folder, or from an installation's own history.

A real history needs a period to be chosen, and jobs that cannot be replayed to be left out. The case's notes
say what that took. Only paths and strings are needed, so that any process can build the same case.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from gpuplan.config.node_pools import with_manager_pools
from gpuplan.config.replay import ReplaySettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.export import ReadOptions
from gpuplan.ingest.jobs import JOB_COLUMNS, TIME, job_specs, to_instants
from gpuplan.model.eligibility import OBSTACLES
from gpuplan.model.errors import InputError
from gpuplan.model.placement import block_for
from gpuplan.model.units import DAY, WEEK, Instant, iso
from gpuplan.model.wording import MOST_NAMED, counted, listed, named
from gpuplan.scheduler.admission import eligibility_of
from gpuplan.simulation.case import Case, load_case
from gpuplan.simulation.cluster import SimulatedCluster
from gpuplan.simulation.flags import parse_time
from gpuplan.simulation.user_rules import chain_members, chained, users_of

LONGEST_DEFAULT = 4 * WEEK
# Any further beyond the jobs, and empty days would make the cluster look idle.
LONGEST_OVERHANG = DAY

SHAPE = ["gpus", "gpus_per_node", "pool", *(name for name in OBSTACLES if name in JOB_COLUMNS)]


def read_case(
    folder: Path | None,
    config: Path,
    start: str | None = None,
    until: str | None = None,
    options: ReadOptions | None = None,
) -> Case:
    """The case in `folder` or, with none, the history of the installation that `config` describes."""
    first = None if start is None else parse_time("--from", start)
    last = None if until is None else parse_time("--until", until)
    if folder is None:
        return _stored_case(config, first, last)
    case = load_case(folder, options)
    case = case if first is None else case.since(first)
    return with_warnings(case if last is None else case.until(last))


def with_warnings(case: Case) -> Case:
    """A case that is replayed as it was written, with notes on what would make its figures mislead."""
    notes, sampled = list(case.notes), set(case.demand["service"])
    if misfits := len(_never_fitting(case, case.arrivals)):
        jobs = counted(misfits, "job")
        notes.append(f"FIFO is blocked for ever: {jobs} cannot fit, with any service at its peak.")
    if unknown := [service.name for service in case.settings.services if service.name not in sampled]:
        notes.append(f"The demand has no sample for {named('service', unknown)}, so none counts as unmet.")
    return with_rules(replace(case, notes=tuple(notes)), case.settings.replay)


def with_rules(case: Case, rules: ReplaySettings) -> Case:
    """The case under these limits and chains, with notes on them.

    A user's earlier jobs count against their limit, so even a case folder then begins as the cluster stood.
    """
    if not rules:
        return case
    members = chain_members(case.runs, rules.chains)
    ruled = replace(
        case,
        settings=case.settings.model_copy(update={"replay": rules}),
        jobs=chained(case.jobs, members),
        notes=(*case.notes, *_rule_notes(case, rules, members)),
    )
    return _carry_over(ruled) if not case.carried and case.runs["started"].notna().all() else ruled


def _rule_notes(case: Case, rules: ReplaySettings, members: list[list[str]]) -> Iterator[str]:
    users = users_of(case.arrivals)
    limits = {user: rules.limit_of(user) for user in set(users)}
    limited = sum(bool(limit.max_jobs or limit.max_gpus) for limit in limits.values())
    chains = sum(len(ids) > 1 for ids in members)
    kept = [f"limits on {counted(limited, 'user')}"] * bool(limited)
    if kept := kept + [f"{counted(chains, 'chain')} of jobs"] * bool(chains):
        yield f"Every policy keeps to the configured {listed(kept)}. Time held back counts as waiting."
    if rules.limits and (nobodys := int((users == "").sum())):
        yield f"No limit binds {counted(nobodys, 'job')} with neither a user nor a team."
    if unknown := [limit.user for limit in rules.limits if limit.user and limit.user not in limits]:
        yield f"replay.limits: no job in this period is of the {named('user', unknown)}. Check the spelling."
    if chains < len(members):
        yield f"replay.chains: fewer than two jobs are found for {counted(len(members) - chains, 'chain')}."
    most = users.map({user: limit.max_gpus for user, limit in limits.items()}).astype(float)
    if larger := int((case.arrivals["gpus"] > most).sum()):
        yield f"Run with no other job of their user: {counted(larger, 'job')} larger than max_gpus."


def _stored_case(config: Path, start: Instant | None, end: Instant | None) -> Case:
    # These are slow to import, and a case in a folder does not need them.
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History

    settings = Settings.load(config)
    with open_database(settings) as engine:
        real, synthetic = History(engine, "real", settings.services), History(engine, "synthetic")
        if real.has_jobs():
            return case_of_history(settings, real.jobs(), real.demand(), start, end)
        if real.has_demand() or not synthetic.has_jobs():
            raise InputError(
                f"{config}: no jobs have been imported. Run `gpuplan import jobs.csv`, or name a case folder."
            )
        case = case_of_history(settings, without_starts(synthetic.jobs()), synthetic.demand(), start, end)
    note = "Nothing is imported, so this is the simulated cluster's history. It is synthetic."
    return replace(case, notes=(note, *case.notes), synthetic=True)


def case_of_history(
    settings: Settings,
    jobs: pd.DataFrame,
    demand: pd.DataFrame,
    start: Instant | None = None,
    end: Instant | None = None,
) -> Case:
    """Make a case of an imported history, as follows. The output notes each of these but the last two.

    - By default the period is the later half of the days that have both jobs and demand, four weeks at most.
      `--from` and `--until` may lie at most a day beyond the first and last submissions.
    - Jobs that were running at the start are placed, largest first, for the time that they had left. Those
      that were waiting are queued. With no `started` column, the cluster begins empty.
    - A job is left out if it never started, or if it has no room on the idle cluster beside the services'
      peaks.
    - A job that was still running runs for as long as it had, and a requeued one runs only its last attempt.
    - A job whose pool is not configured may run in any, and a service with no demand keeps its peak.
    - Jobs that reuse an id are named `4711#2`, `4711#3` and so on.
    - A job with a run time of zero starts when there is room, and ends at once.
    """
    demand = demand[demand["service"].isin([service.name for service in settings.services])]
    start, end = _period(settings, jobs, demand, start, end)
    learned = max(start - to_instants(jobs["submitted"]).min(), 0) / DAY
    period = f"Replayed from {iso(start)} to {iso(end)}, with {learned:.1f} days before it to learn from."
    if end - start < DAY:
        period += " Under a day is too little to judge a cluster by."
    case = _carry_over(_tidy(Case(settings, start, end, jobs, demand, (period,))))
    case = _keep_unknown_peaks(replace(case, notes=(*case.notes, *_demand_gaps(case))))
    return with_rules(case, settings.replay)


def without_starts(jobs: pd.DataFrame) -> pd.DataFrame:
    """For a synthetic history, whose starts are no evidence of how faithful the simulator is."""
    return jobs.assign(started=pd.Series(pd.NaT, jobs.index, TIME))


def _period(
    settings: Settings, jobs: pd.DataFrame, demand: pd.DataFrame, start: Instant | None, end: Instant | None
) -> tuple[Instant, Instant]:
    submitted, sampled = to_instants(jobs["submitted"]), to_instants(demand["time"])
    first, last = float(submitted.min()), float(submitted.max())
    recorded = f"The history's jobs were submitted from {iso(first)} to {iso(last)}."
    if start is not None and start > last:
        raise InputError(f"--from is after the last job. {recorded}")
    if end is not None and end <= first:
        raise InputError(f"--until is not after the first job. {recorded}")
    if start is not None and end is not None and end <= start:
        raise InputError("--until must be after --from.")
    if start is not None and start < first - LONGEST_OVERHANG:
        raise InputError(
            f"--from is over a day before the first job. {recorded} Give a later time, or leave it out."
        )
    if end is not None and end > last + LONGEST_OVERHANG:
        raise InputError(
            f"--until is over a day after the last job. {recorded} Give an earlier time, or leave it out."
        )
    history_ends = settings.step_start(last) + settings.step_seconds
    # Prefer the days that have both jobs and demand.
    both_from, both_until = max(first, sampled.min()), min(last, sampled.max())
    if len(sampled) and max(both_from, start or both_from) < min(both_until, end or both_until):
        first, last = both_from, both_until
    if end is None:
        end = settings.step_start(last) + settings.step_seconds
    if start is None:
        busy_until = min(end, history_ends)
        middle = (first + min(busy_until, last)) / 2
        start = settings.step_start(max(middle, busy_until - LONGEST_DEFAULT))
    return float(start), float(end)


def _carry_over(case: Case) -> Case:
    earlier = case.runs[to_instants(case.runs["submitted"]) < case.start]
    started = to_instants(earlier["started"])
    unfinished = started + earlier["run_seconds"] > case.start
    if unfinished.any():
        running = int((started[unfinished] <= case.start).sum())
        note = (
            f"It begins as the cluster really stood, with {counted(running, 'job')} running and "
            f"{unfinished.sum() - running:,} waiting. Their work counts, and their waits do not."
        )
    elif started.isna().any():
        note = "It begins with no job running, as the history has no start times. Early waits are too short."
    else:
        return case
    return replace(case, carried=frozenset(earlier["id"][unfinished]), notes=(*case.notes, note))


def _demand_gaps(case: Case) -> Iterator[str]:
    for name, times in to_instants(case.demand["time"]).groupby(case.demand["service"]):
        if case.start < times.min() < case.end:
            yield f"The demand for {name} begins at {iso(times.min())}. Until then it counts as none."
        if case.start <= times.max() < case.end - DAY:
            yield f"The demand for {name} ends at {iso(times.max())}. Its last sample holds from then on."


def _keep_unknown_peaks(case: Case) -> Case:
    """Nothing may be lent by a service whose demand in the period is unknown, or lending would look free."""
    times = to_instants(case.demand["time"])
    known = set(case.demand["service"][times.between(case.start - DAY, case.end, "left")])
    services = case.settings.services
    kept = tuple(s if s.name in known else s.model_copy(update={"min_gpus": s.max_gpus}) for s in services)
    notes = [
        f"No demand is imported for {s.name} in this period, so it keeps its peak of {s.max_gpus} GPUs."
        for s in services
        if s.name not in known
    ]
    return replace(
        case,
        settings=case.settings.model_copy(update={"services": kept}),
        demand=case.demand[case.demand["service"].isin(known)],
        notes=(*case.notes, *notes),
    )


def _tidy(case: Case) -> Case:
    jobs = _one_id_for_each_job(case.jobs)
    pools = [pool.name for pool in case.settings.cluster_pools()]
    unknown_pool = jobs["pool"].notna() & ~jobs["pool"].isin(pools)
    renamed = replace(case, jobs=jobs)
    placed = replace(case, jobs=jobs.assign(pool=jobs["pool"].mask(unknown_pool)))
    misfits = _never_fitting(placed, placed.runs)
    left_out = placed.judged[placed.judged["id"].isin(misfits["id"])]
    borrowers = _fitting_in_lent_gpus(placed, left_out)
    if len(left_out) and len(left_out) == len(placed.judged):
        raise _nothing_fits(case, left_out, borrowers)
    return replace(
        case,
        jobs=placed.jobs[~jobs["id"].isin(misfits["id"])],
        notes=(*case.notes, *_notes(renamed, pools, left_out)),
        left_to_lending=_share_of_work(placed, borrowers),
        misfits=left_out,
    )


def _never_fitting(case: Case, jobs: pd.DataFrame) -> pd.DataFrame:
    """Those with no room on the idle cluster, beside the services' peaks. One would block FIFO for ever."""
    idle = SimulatedCluster(case.settings).observe(case.start)
    has_spot = any(pool.spot for pool in case.settings.pools)
    shape = [*SHAPE, "checkpointable", "queue"] if has_spot else SHAPE
    shapes = jobs.drop_duplicates(shape)
    specs = (with_manager_pools(job, case.settings) if has_spot else job for job in job_specs(shapes))
    rules, free = eligibility_of(case.settings, idle.nodes), idle.free_gpus()
    misfit = [block_for(job, rules, free) is None for job in specs]
    return jobs.merge(shapes.loc[misfit, shape], on=shape)


def _fitting_in_lent_gpus(case: Case, misfits: pd.DataFrame) -> pd.DataFrame:
    shrunk = tuple(s.model_copy(update={"max_gpus": s.min_gpus}) for s in case.settings.services)
    lending = replace(case, settings=case.settings.model_copy(update={"services": shrunk}))
    return misfits[~misfits["id"].isin(_never_fitting(lending, misfits)["id"])]


def _share_of_work(case: Case, jobs: pd.DataFrame) -> float:
    part, whole = (float((rows["gpus"] * rows["run_seconds"]).sum()) for rows in (jobs, case.judged))
    return part / whole if whole else 0.0


def _nothing_fits(case: Case, misfits: pd.DataFrame, borrowers: pd.DataFrame) -> InputError:
    cause = (
        f"beside the services' peaks. Only lending could run {len(borrowers):,} of them, so FIFO gives "
        "nothing to compare with. Add nodes or lower a service's max_gpus in the configuration."
        if len(borrowers)
        else "even on the idle cluster. Check the configuration's nodes and the services' min_gpus."
    )
    return InputError(
        f"no job submitted from {iso(case.start)} to {iso(case.end)} "
        f"({counted(len(misfits), 'job')} of {_some(misfits['gpus'])} GPUs) has room {cause}"
    )


def _one_id_for_each_job(jobs: pd.DataFrame) -> pd.DataFrame:
    """Managers reuse ids, and may date a requeued attempt afresh. A new job's attempts start over."""
    jobs = jobs.sort_values(["submitted", "attempt"], kind="stable", ignore_index=True)
    starts_over = jobs["attempt"] <= jobs.groupby("id")["attempt"].shift()
    use = starts_over.groupby(jobs["id"]).cumsum() + 1
    ids = jobs["id"].where(use == 1, jobs["id"] + "#" + use.astype(str))
    return jobs.assign(id=ids, submitted=jobs["submitted"].groupby(ids).transform("min"))


def _notes(case: Case, pools: list[str], misfits: pd.DataFrame) -> Iterator[str]:
    rows = case.jobs[to_instants(case.jobs["submitted"]).between(case.start, case.end, "left")]
    last = rows.drop_duplicates("id", keep="last")
    if len(misfits):
        yield (
            f"Left out: {counted(len(misfits), 'job')} of {_some(misfits['gpus'])} GPUs, with a size or "
            "shape that has no room even on the idle cluster, with any service at its peak. "
            f"{'Spot pools take only checkpointable jobs. ' * any(p.spot for p in case.settings.pools)}"
            f"That is {_share_of_work(case, misfits):.1%} of the GPU-hours submitted."
        )
    if never_ran := len(last) - len(case.arrivals):
        yield f"Left out: {counted(never_ran, 'job')} that never started, and so had no run time."
    if len(strays := last["pool"][last["pool"].notna() & ~last["pool"].isin(pools)]):
        jobs = counted(len(strays), "job")
        yield f"Run in any pool: {jobs} whose pool is not configured ({_some(strays)})."
    if running := int((last["outcome"] == "running").sum()):
        yield f"Cut short: {counted(running, 'job')} still running when the history was exported."
    if requeued := int((case.arrivals["attempt"] > 0).sum()):
        yield f"Replayed as the last attempt only: {counted(requeued, 'job')} that had been requeued."


def _some(values: "pd.Series[Any]") -> str:
    distinct = [str(value) for value in values.drop_duplicates().sort_values()]
    return ", ".join([*distinct[:MOST_NAMED], *(["..."] if len(distinct) > MOST_NAMED else [])])
