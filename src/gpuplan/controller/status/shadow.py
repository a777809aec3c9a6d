"""A shadow period's decisions, matched with the history.

What gpuplan would have done in a shadow period, beside what happened.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import mean, median

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.controller.status.source import StatusSource
from gpuplan.controller.status.text import local, span
from gpuplan.controller.status.views import Time, Versioned, View
from gpuplan.ingest.jobs import job_table, start_instants, to_instants
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import DAY, HOUR, Instant
from gpuplan.reports.pages import TextTable
from gpuplan.storage.audit import AuditRecord, read_audit
from gpuplan.storage.journal import CycleContext

MOST_JOBS = 10
CAVEAT = (
    "Shadow decisions do not build on each other: each is made on the cluster as it really was, so the same "
    "free GPUs may go to one job after another. The would-be waits are therefore optimistic. For waits that "
    "account for every earlier decision, run `gpuplan replay`."
)


class JobComparison(View):
    """Waits count from when it was ready, or the period began. If it still waits, up to the period's end.

    With no `would_start`, gpuplan had not chosen it by then, and its would-be wait is the real one.
    """

    id: str
    gpus: int
    started: Time | None
    would_start: Time | None
    wait_seconds: float
    would_wait_seconds: float


class ServiceComparison(View):
    """The figures of demand cover only `demand_hours`, and leave out what is above `max_gpus`."""

    name: str
    hours: float
    held_gpu_hours: float
    lendable_gpu_hours: float
    demand_hours: float
    demand_gpu_hours: float
    missed_by_floors_gpu_hours: float
    really_missed_gpu_hours: float


class ShadowComparison(Versioned):
    since: Time
    until: Time
    synthetic: bool
    jobs: list[JobComparison]
    services: list[ServiceComparison]
    notes: list[str]


def compare_shadow(source: StatusSource, days: float) -> ShadowComparison:
    state, earliest = source.states.get("shadow"), source.now - days * DAY
    if state is None or state.context.snapshot.time < earliest:
        raise GpuplanError(
            f"No cycle ran in shadow mode in the last {days:g} days. Raise --days, or run `gpuplan up` "
            "with a queue or a service that is not applied. See also `gpuplan replay`."
        )
    # A decision is logged once, so one from before the period may still stand in it.
    basis, entries = state.context, read_audit(source.engine)
    until, holdings = basis.snapshot.time, source.journal.holdings(earliest - basis.step_seconds)
    decided = [entry for entry in entries if entry.mode == "shadow"]
    since = _beginning(source, decided, holdings, earliest, until)
    done = [entry for entry in entries if entry.mode == "apply" and since <= entry.time <= until]
    started = {entry.subject for entry in done if entry.action == "start"}
    scaled = {entry.subject for entry in done if entry.action == "scale"}
    demand = source.history.demand(since - basis.step_seconds)
    steps = holdings[(holdings["time"] + basis.step_seconds > since) & (holdings["time"] <= until)]
    notes = [CAVEAT]
    if started or scaled:
        notes.append("Jobs and services that gpuplan really acted on in this period are left out.")
    return ShadowComparison(
        since=since,
        until=until,
        synthetic=not source.settings.managers,
        jobs=[job for job in _jobs(source, basis, decided, since) if job.id not in started],
        services=[
            _service(service, steps[steps["service"] == service.name], demand, basis, since)
            for service in source.settings.services
            if service.name not in scaled
        ],
        notes=notes,
    )


def _beginning(
    source: StatusSource,
    decided: Sequence[AuditRecord],
    holdings: pd.DataFrame,
    earliest: Instant,
    until: Instant,
) -> Instant:
    """The first sign of a shadow cycle. Holdings are kept in either mode, so they tell only without apply."""
    first = decided[0].time if decided else until
    if "apply" not in source.states and not holdings.empty:
        # The first cycle ran at some time in that step.
        first = min(first, holdings["time"].min() + source.settings.step_seconds)
    return max(first, earliest)


def _jobs(
    source: StatusSource, basis: CycleContext, decided: Sequence[AuditRecord], since: Instant
) -> Iterator[JobComparison]:
    """The first attempt of each job that waited in the period, in a queue that gpuplan is given."""
    snapshot, settings = basis.snapshot, source.settings
    live = job_table(snapshot.running, snapshot.waiting, snapshot.time)
    jobs = pd.concat([source.history.jobs(), live]).sort_values(["submitted", "attempt"], kind="stable")
    jobs = jobs.drop_duplicates(["id", "submitted"])
    jobs = jobs.assign(
        start=start_instants(jobs), ready=to_instants(jobs[["submitted", "earliest"]].max(axis=1))
    )
    jobs = jobs[
        jobs["start"].between(since, snapshot.time) | jobs["start"].isna() & jobs["id"].isin(live["id"])
    ]
    if settings.managers:
        jobs = jobs[jobs["queue"].isin([queue.name for queue in settings.queues])]
    chosen = defaultdict(list)
    for entry in decided:
        if entry.action == "start":
            chosen[entry.subject].append(entry.time)
    for job in jobs[["id", "gpus", "start", "ready"]].to_dict("records"):
        started = None if pd.isna(job["start"]) else job["start"]
        end = snapshot.time if started is None else started
        # Ids are reused. Managers round times to the second.
        would = next((time for time in chosen[job["id"]] if job["ready"] - 1 <= time <= end + 1), None)
        ready = min(max(job["ready"], since), end)
        yield JobComparison(
            id=job["id"],
            gpus=job["gpus"],
            started=started,
            would_start=would,
            wait_seconds=end - ready,
            would_wait_seconds=(end if would is None else min(max(would, ready), end)) - ready,
        )


def _service(
    service: ServiceSettings, steps: pd.DataFrame, demand: pd.DataFrame, basis: CycleContext, since: Instant
) -> ServiceComparison:
    """A step's samples share its time equally."""
    ends = (steps["time"] + basis.step_seconds).clip(upper=basis.snapshot.time)
    steps = steps.assign(hours=(ends - steps["time"].clip(lower=since)) / HOUR)
    own = demand[demand["service"] == service.name]
    times = to_instants(own["time"])
    wanted = {"time": times - times % basis.step_seconds, "wanted": own["gpus"].clip(upper=service.max_gpus)}
    samples = pd.DataFrame(wanted).merge(steps.astype({"time": "float64"}), on="time")
    hours = samples["hours"] / samples.groupby("time")["hours"].transform("size")
    return ServiceComparison(
        name=service.name,
        hours=steps["hours"].sum(),
        held_gpu_hours=(steps["gpus"] * steps["hours"]).sum(),
        lendable_gpu_hours=((steps["gpus"] - steps["floor"]).clip(lower=0) * steps["hours"]).sum(),
        demand_hours=hours.sum(),
        demand_gpu_hours=(samples["wanted"] * hours).sum(),
        missed_by_floors_gpu_hours=((samples["wanted"] - samples["floor"]).clip(lower=0) * hours).sum(),
        really_missed_gpu_hours=((samples["wanted"] - samples["gpus"]).clip(lower=0) * hours).sum(),
    )


def period(compared: ShadowComparison) -> str:
    since, until = (f"{local(time):%Y-%m-%d %H:%M}" for time in (compared.since, compared.until))
    where = ", on the simulated cluster's synthetic work" if compared.synthetic else ""
    return f"In shadow from {since} to {until} {local(compared.until):%Z}{where}."


def tables(compared: ShadowComparison) -> list[TextTable]:
    every = [_waits(compared.jobs), _largest_gains(compared.jobs), _services(compared.services)]
    return [table for table in every if table.rows]


def _waits(jobs: list[JobComparison]) -> TextTable:
    chosen = [job for job in jobs if job.would_start is not None]
    groups = {
        "gpuplan chose it; started": [job for job in chosen if job.started is not None],
        "gpuplan chose it; still waits": [job for job in chosen if job.started is None],
        "Not chosen; started": [j for j in jobs if j.would_start is None and j.started is not None],
        "Not chosen; still waits": [j for j in jobs if j.would_start is None and j.started is None],
    }
    rows = []
    for name, group in groups.items():
        if group:
            real, would = [job.wait_seconds for job in group], [job.would_wait_seconds for job in group]
            figures = [span(average(waits)) for average in (median, mean) for waits in (real, would)]
            if group[0].would_start is None:
                figures[1::2] = ["unknown"] * 2
            rows.append([name, f"{len(group):,}", *figures])
    header = ("Jobs", "Count", "Median real", "Median would-be", "Mean real", "Mean would-be")
    return TextTable(
        "Waits", header, rows, "A job that was not chosen might have waited longer under gpuplan."
    )


def _largest_gains(jobs: list[JobComparison]) -> TextTable:
    sooner = [job for job in jobs if job.would_wait_seconds < job.wait_seconds]
    sooner.sort(key=lambda job: job.would_wait_seconds - job.wait_seconds)
    rows = [
        (
            j.id,
            str(j.gpus),
            span(j.wait_seconds) + " so far" * (j.started is None),
            span(j.would_wait_seconds),
        )
        for j in sooner[:MOST_JOBS]
    ]
    return TextTable("The largest differences", ("Job", "GPUs", "Real wait", "Would-be wait"), rows)


def _services(services: list[ServiceComparison]) -> TextTable:
    def missed(service: ServiceComparison, gpu_hours: float) -> str:
        if not service.demand_hours:
            return "unknown"
        return f"{gpu_hours:,.1f} ({gpu_hours / (service.demand_gpu_hours or 1):.2%})"

    rows = [
        (
            s.name,
            f"{s.held_gpu_hours:,.1f}",
            f"{s.lendable_gpu_hours:,.1f}",
            f"{s.demand_gpu_hours:,.1f}" if s.demand_hours else "unknown",
            missed(s, s.missed_by_floors_gpu_hours),
            missed(s, s.really_missed_gpu_hours),
        )
        for s in services
    ]
    header = ("Service", "Held", "Could have lent", "Demand", "Floors would have missed", "Really missed")
    return TextTable(
        "Services, in GPU-hours", header, rows, "As if each had lent everything above its floor."
    )
