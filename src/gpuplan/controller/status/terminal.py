"""What `gpuplan status`, `explain` and `compare` print."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import mean, median

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpuplan.controller.status import views
from gpuplan.model.units import Instant
from gpuplan.model.wording import listed, printable
from gpuplan.reports.formatting import TextTable, ago, clock, local, sentence, span

MOST_JOBS = 20
MOST_GAINS = 10
CONTROLS = {
    "apply": "gpuplan",
    "shadow": "its cluster manager; gpuplan only says what it would do",
    "ranked": "Slurm, in the order that gpuplan gives it",
    "observed": "its cluster manager; gpuplan only observes it",
}


def draw_status(status: views.Status) -> Group:
    now = status.time
    running = [job for job in status.jobs if job.started is not None]
    waiting = [job for job in status.jobs if job.started is None]
    gap = "" if status.gap is None else f", at most {status.gap:.1%} from the optimum"
    whose = "the team's jobs" if status.team else "jobs"
    gpus = f"{status.gpus:,}"
    if status.whole_gpus != status.gpus:
        gpus = f"{status.whole_gpus:,}, offered as {gpus} GPUs and slices"
    facts = {
        "Mode": f"{status.mode}: {views.MODES[status.mode]}",
        "Cluster": "simulated, with synthetic jobs and demand" if status.synthetic else "",
        "Team": status.team and f"{status.team}: no other team's jobs or services are shown or counted",
        "Time": f"{local(now):%Y-%m-%d %H:%M %Z}",
        "Queues": "; ".join(f"{queue.name} is {queue.handling}" for queue in status.queues),
        "Configuration": status.configuration_error and "BROKEN: the last good one is in force",
        "Planner": _heartbeat(status.planner, now),
        "Cycles": f"FAILING since {clock(status.failing.since, now)}" if status.failing else None,
        "Watchdog": _heartbeat(status.watchdog, now),
        "Last cycle": ago(status.cycle, now),
        "Last solve": ago(status.solve, now) + gap,
        "Plan by": status.decided_by and views.SOLVERS[status.decided_by],
        "GPUs": f"{gpus}, of which {whose} hold {sum(j.gpus for j in running):,}" * bool(status.gpus),
    }
    services = [_service(service, now) for service in status.services]
    parts = [
        _facts(facts),
        *_table(
            "Services", ("Service", "Mode", "Holds", "Plan", "Floor", "Forecast", "Highest p90"), services
        ),
        *_table(
            "Budgets this month",
            ("Team", "Budget", "Spent", "Projected", "State"),
            [[b.team, *map(b.amount, (b.budget, b.spent, b.projected)), b.standing] for b in status.budgets],
        ),
        *_directives(status),
        *_table(
            f"Running: {len(running):,}",
            ("Job", "GPUs", "Nodes", "Since", "Until about", "Note"),
            [_running(job, now) for job in running[:MOST_JOBS]],
        ),
        *_table(
            f"Waiting: {status.waiting_jobs:,}",
            ("Job", "GPUs", "Age", "Starts", "Why"),
            [_waiting(job, now) for job in waiting[:MOST_JOBS]],
        ),
    ]
    if max(len(running), len(waiting)) > MOST_JOBS:
        parts.append(Text(f"The first {MOST_JOBS} of each are shown. See `gpuplan explain JOB`, or --json."))
    return Group(*parts)


def draw_job(detail: views.JobDetail) -> Group:
    job, now = detail.job, detail.time
    outcome = f" ({job.outcome})" if job.outcome else ""
    backoff = job.backoff
    facts = {
        "Job": job.id,
        "Name": job.name,
        "User": job.user,
        "Team": job.team,
        "Queue": job.queue,
        "State": job.state.replace("_", " ") + outcome,
        "Priority": None if job.priority is None else f"{job.priority:g}",
        "Behind it": f"{job.unlisted:,} more tasks of its array" * bool(job.unlisted),
        "Run by": job.control and CONTROLS[job.control],
        "GPUs": f"{job.gpus:,} on {_nodes(job.nodes)}" if job.nodes else f"{job.gpus:,}",
        "Submitted": clock(job.submitted, now),
        "Started": None if job.started is None else clock(job.started, now),
        "Starts": _start(job, now) if job.start else None,
        "Ended" if job.state == "ended" else "Ends about": None if job.end is None else clock(job.end, now),
        "Why": sentence(job.reason or "", now),
        "Last stopped": _last_stop(detail.audit, now),
        "Failed starts": f"{backoff.failures}. The last: {backoff.reason}" if backoff else None,
        "As of": f"the last cycle, {ago(detail.cycle, now)}; times are in {local(now):%Z}",
    }
    entries = [_entry(entry, now) for entry in detail.audit]
    header = ("Time", "Action", "Nodes", "Decided by", "Why", "Result")
    return Group(_facts(facts), *_table("Audit log", header, entries))


def shadow_period(compared: views.ShadowComparison) -> str:
    since, until = (f"{local(time):%Y-%m-%d %H:%M}" for time in (compared.since, compared.until))
    where = ", on the simulated cluster's synthetic work" if compared.synthetic else ""
    return f"In shadow from {since} to {until} {local(compared.until):%Z}{where}."


def shadow_tables(compared: views.ShadowComparison) -> list[TextTable]:
    every = [_waits(compared.jobs), _largest_gains(compared.jobs), _service_comparison(compared.services)]
    return [table for table in every if table.rows]


def _heartbeat(heartbeat: views.Heartbeat, now: Instant) -> str:
    if heartbeat.last_beat is None:
        return "has never run"
    return f"{'running' if heartbeat.alive else 'SILENT'}, last heard {ago(heartbeat.last_beat, now)}"


def _service(service: views.ServiceView, now: Instant) -> list[str]:
    step, peak = service.now, service.peak
    notes = {
        "below its floor": service.is_below_floor,
        "saturated": service.saturated,
        "demand unknown": not service.demand_known,
    }
    return [
        service.name + "".join(f" ({note})" for note, applies in notes.items() if applies),
        service.control,
        *map(str, (service.gpus, step.gpus, step.floor)),
        f"{step.p50:.1f} ({step.p10:.1f} to {step.p90:.1f})",
        f"{peak.p90:.1f} at {clock(peak.time, now)}",
    ]


def _directives(status: views.Status) -> list[RenderableType]:
    now, header = status.time, ("ID", "What", "By", "Given", "Note")
    rows = [
        [str(d.id), sentence(d.text, now), d.actor, clock(d.given, now), d.note] for d in status.directives
    ]
    if status.team:  # A team can neither undo one nor read its note.
        return _table("Operators' directives", header[:-1], [row[:-1] for row in rows])
    return _table("Directives, which `gpuplan undo ID` takes back", header, rows)


def _running(job: views.JobView, now: Instant) -> list[str]:
    usual = "only observed" if job.control == "observed" else "starting" * (job.state != "running")
    note = job.reason or usual
    times = clock(job.started, now), clock(job.end, now)
    return [job.id, str(job.gpus), listed(job.nodes) if job.nodes else "-", *times, sentence(note, now)]


def _waiting(job: views.JobView, now: Instant) -> list[str]:
    age, reason = span(now - job.submitted), sentence(job.reason or "", now)
    more = f" and {job.unlisted:,} more" * bool(job.unlisted)
    return [job.id + more, str(job.gpus), age, _start(job, now), reason]


def _start(job: views.JobView, now: Instant) -> str:
    if (start := job.start) is None:
        return "-"
    if start.earliest == start.latest:
        return clock(start.expected, now)
    return f"{clock(start.expected, now)} ({clock(start.earliest, now)} to {clock(start.latest, now)})"


def _last_stop(entries: Sequence[views.AuditEntry], now: Instant) -> str | None:
    stop = next((entry for entry in reversed(entries) if entry.action == "stop" and entry.applied), None)
    if not (stop and stop.decided_by):
        return None
    return f"{clock(stop.time, now)}, by {views.SOLVERS[stop.decided_by]}. {stop.reason}"


def _entry(entry: views.AuditEntry, now: Instant) -> list[str]:
    why = sentence(entry.reason or "Not recorded.", now)
    return [clock(entry.time, now), entry.action, _nodes(entry.nodes), entry.who, why, entry.result]


def _nodes(nodes: Mapping[str, int]) -> str:
    return ", ".join(f"{node} ({gpus})" for node, gpus in nodes.items())


def _facts(facts: Mapping[str, str | None]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in facts.items():
        if value:
            grid.add_row(name, Text(printable(value)))
    return grid


def _table(title: str, header: Iterable[str], rows: Sequence[Sequence[str]]) -> list[RenderableType]:
    """A titled table, or nothing if it has no rows. Cells are `Text`, so that none is taken for markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in header:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return [Text(f"\n{title}", "bold"), table] if rows else []


def _waits(jobs: list[views.JobComparison]) -> TextTable:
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
    note = "A job that was not chosen might have waited longer under gpuplan."
    return TextTable("Waits", header, rows, note)


def _largest_gains(jobs: list[views.JobComparison]) -> TextTable:
    sooner = [job for job in jobs if job.would_wait_seconds < job.wait_seconds]
    sooner.sort(key=lambda job: job.would_wait_seconds - job.wait_seconds)
    rows = []
    for job in sooner[:MOST_GAINS]:
        real = span(job.wait_seconds) + " so far" * (job.started is None)
        rows.append((job.id, str(job.gpus), real, span(job.would_wait_seconds)))
    return TextTable("The largest differences", ("Job", "GPUs", "Real wait", "Would-be wait"), rows)


def _service_comparison(services: list[views.ServiceComparison]) -> TextTable:
    def missed(service: views.ServiceComparison, gpu_hours: float) -> str:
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
    note = "As if each had lent everything above its floor."
    return TextTable("Services, in GPU-hours", header, rows, note)
