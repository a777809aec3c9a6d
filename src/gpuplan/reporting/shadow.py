"""What gpuplan would have done in a shadow period, beside what happened."""

from statistics import mean, median

from gpuplan.reporting.comparison import Table
from gpuplan.reporting.status import Time, Versioned, View
from gpuplan.reporting.status_words import local, span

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


def period(compared: ShadowComparison) -> str:
    since, until = (f"{local(time):%Y-%m-%d %H:%M}" for time in (compared.since, compared.until))
    where = ", on the simulated cluster's synthetic work" if compared.synthetic else ""
    return f"In shadow from {since} to {until} {local(compared.until):%Z}{where}."


def tables(compared: ShadowComparison) -> list[Table]:
    every = [_waits(compared.jobs), _largest_gains(compared.jobs), _services(compared.services)]
    return [table for table in every if table.rows]


def _waits(jobs: list[JobComparison]) -> Table:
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
    return Table("Waits", header, rows, "A job that was not chosen might have waited longer under gpuplan.")


def _largest_gains(jobs: list[JobComparison]) -> Table:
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
    return Table("The largest differences", ("Job", "GPUs", "Real wait", "Would-be wait"), rows)


def _services(services: list[ServiceComparison]) -> Table:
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
    return Table("Services, in GPU-hours", header, rows, "As if each had lent everything above its floor.")
