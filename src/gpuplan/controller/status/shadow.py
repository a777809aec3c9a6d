"""What gpuplan would have done in shadow mode, compared with what really happened."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.controller.status.source import StatusSource
from gpuplan.controller.status.views import JobComparison, ServiceComparison, ShadowComparison
from gpuplan.ingest.jobs import job_table, start_instants, to_instants
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import DAY, HOUR, Instant
from gpuplan.storage.audit import AuditRecord, read_audit
from gpuplan.storage.cycles import CycleContext

CAVEAT = (
    "Shadow decisions do not build on each other: each is made on the cluster as it really was, so the same "
    "free GPUs may go to one job after another. The would-be waits are therefore optimistic. For waits that "
    "account for every earlier decision, run `gpuplan replay`."
)


def compare_shadow(source: StatusSource, days: float) -> ShadowComparison:
    """Match the shadow decisions of the last `days` with the history of jobs and demand."""
    state, earliest = source.states.get("shadow"), source.now - days * DAY
    if state is None or state.context.snapshot.time < earliest:
        raise GpuplanError(
            f"No cycle ran in shadow mode in the last {days:g} days. Raise --days, or run `gpuplan up` "
            "with a queue or a service that is not applied. See also `gpuplan replay`."
        )
    # A decision is logged once, so one from before the period may still stand in it.
    context, entries = state.context, read_audit(source.engine)
    until, holdings = context.snapshot.time, source.journal.holdings(earliest - context.step_seconds)
    decided = [entry for entry in entries if entry.mode == "shadow"]
    since = _beginning(source, decided, holdings, earliest, until)
    done = [entry for entry in entries if entry.mode == "apply" and since <= entry.time <= until]
    started = {entry.subject for entry in done if entry.action == "start"}
    scaled = {entry.subject for entry in done if entry.action == "scale"}
    demand = source.history.demand(since - context.step_seconds)
    steps = holdings[(holdings["time"] + context.step_seconds > since) & (holdings["time"] <= until)]
    notes = [CAVEAT]
    if started or scaled:
        notes.append("Jobs and services that gpuplan really acted on in this period are left out.")
    return ShadowComparison(
        since=since,
        until=until,
        synthetic=not source.settings.managers,
        jobs=[job for job in _jobs(source, context, decided, since) if job.id not in started],
        services=[
            _service(service, steps[steps["service"] == service.name], demand, context, since)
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
    source: StatusSource, context: CycleContext, decided: Sequence[AuditRecord], since: Instant
) -> Iterator[JobComparison]:
    """The first attempt of each job that waited in the period, in a queue that gpuplan is given."""
    snapshot, settings = context.snapshot, source.settings
    live = job_table(snapshot.running, snapshot.waiting, snapshot.time)
    jobs = pd.concat([source.history.jobs(), live]).sort_values(["submitted", "attempt"], kind="stable")
    jobs = jobs.drop_duplicates(["id", "submitted"])
    ready_at = jobs[["submitted", "earliest"]].max(axis=1)
    jobs = jobs.assign(start=start_instants(jobs), ready=to_instants(ready_at))
    still_waits = jobs["start"].isna() & jobs["id"].isin(live["id"])
    jobs = jobs[jobs["start"].between(since, snapshot.time) | still_waits]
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
    service: ServiceSettings, steps: pd.DataFrame, demand: pd.DataFrame, context: CycleContext, since: Instant
) -> ServiceComparison:
    """A step's samples share its time equally."""
    ends = (steps["time"] + context.step_seconds).clip(upper=context.snapshot.time)
    steps = steps.assign(hours=(ends - steps["time"].clip(lower=since)) / HOUR)
    own = demand[demand["service"] == service.name]
    times = to_instants(own["time"])
    wanted = own["gpus"].clip(upper=service.max_gpus)
    samples = pd.DataFrame({"time": times - times % context.step_seconds, "wanted": wanted})
    samples = samples.merge(steps.astype({"time": "float64"}), on="time")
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
