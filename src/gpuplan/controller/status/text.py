"""The status and one job's story, as people read them. Every cell is `Text`, so none is taken for markup.

Times and users' text, as the terminal shows them. Times are in the reader's own zone.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from gpuplan.controller.status.views import AuditEntry, Heartbeat, JobDetail, JobView, ServiceView, Status
from gpuplan.model.units import DAY, HOUR, MINUTE, Instant
from gpuplan.model.wording import listed
from gpuplan.reports.plan_grid import printable

MOST_JOBS = 20
MODES = {
    "shadow": "gpuplan plans, and changes nothing.",
    "apply": "gpuplan acts on the queues and services that it applies.",
    "paused": "gpuplan changes nothing, and held jobs stay held, until `gpuplan resume`.",
    "released": "the cluster managers decide alone, until `gpuplan resume`.",
}
CONTROLS = {
    "apply": "gpuplan",
    "shadow": "its cluster manager; gpuplan only says what it would do",
    "observed": "its cluster manager; gpuplan only observes it",
}

_ISO = re.compile(r"\b[12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\dZ")


def draw_status(status: Status) -> Group:
    now = status.time
    running = [job for job in status.jobs if job.started is not None]
    waiting = [job for job in status.jobs if job.started is None]
    gap = "" if status.gap is None else f", at most {status.gap:.1%} from the optimum"
    facts = {
        "Mode": f"{status.mode}: {MODES[status.mode]}",
        "Cluster": "simulated, with synthetic jobs and demand" if status.synthetic else "",
        "Time": f"{local(now):%Y-%m-%d %H:%M %Z}",
        "Planner": _pulse(status.planner, now),
        "Watchdog": _pulse(status.watchdog, now),
        "Last cycle": ago(status.cycle, now),
        "Last solve": ago(status.solve, now) + gap,
        "GPUs": f"{status.gpus:,}, of which jobs hold {sum(j.gpus for j in running):,}" * bool(status.gpus),
    }
    services = [_service(service, now) for service in status.services]
    parts = [
        _facts(facts),
        *_table(
            "Services", ("Service", "Mode", "Holds", "Plan", "Floor", "Forecast", "Highest p90"), services
        ),
        *_table(
            f"Running: {len(running):,}",
            ("Job", "GPUs", "Nodes", "Since", "Until about", "Note"),
            [_running(job, now) for job in running[:MOST_JOBS]],
        ),
        *_table(
            f"Waiting: {len(waiting):,}",
            ("Job", "GPUs", "Waited", "Starts", "Why"),
            [_waiting(job, now) for job in waiting[:MOST_JOBS]],
        ),
    ]
    if max(len(running), len(waiting)) > MOST_JOBS:
        parts.append(Text(f"The first {MOST_JOBS} of each are shown. See `gpuplan explain JOB`, or --json."))
    return Group(*parts)


def draw_job(detail: JobDetail) -> Group:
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
        "Decided by": job.control and CONTROLS[job.control],
        "GPUs": f"{job.gpus:,} on {_nodes(job.nodes)}" if job.nodes else f"{job.gpus:,}",
        "Submitted": clock(job.submitted, now),
        "Started": None if job.started is None else clock(job.started, now),
        "Starts": _start(job, now) if job.start else None,
        "Ended" if job.state == "ended" else "Ends about": None if job.end is None else clock(job.end, now),
        "Why": sentence(job.reason or "", now),
        "Failed starts": f"{backoff.failures}. The last: {backoff.reason}" if backoff else None,
        "As of": f"the last cycle, {ago(detail.cycle, now)}; times are in {local(now):%Z}",
    }
    entries = [_entry(entry, now) for entry in detail.audit]
    return Group(_facts(facts), *_table("Audit log", ("Time", "Action", "Nodes", "Cause", "Result"), entries))


def _pulse(pulse: Heartbeat, now: Instant) -> str:
    if pulse.last_beat is None:
        return "has never run"
    return f"{'beats' if pulse.alive else 'SILENT'}, last {ago(pulse.last_beat, now)}"


def _service(service: ServiceView, now: Instant) -> list[str]:
    step, peak = service.now, service.peak
    return [
        service.name + " (saturated)" * service.saturated + " (demand unknown)" * (not service.demand_known),
        service.control,
        *map(str, (service.gpus, step.gpus, step.floor)),
        f"{step.p50:.1f} ({step.p10:.1f} to {step.p90:.1f})",
        f"{peak.p90:.1f} at {clock(peak.time, now)}",
    ]


def _running(job: JobView, now: Instant) -> list[str]:
    note = job.reason or (
        "only observed" if job.control == "observed" else "starting" * (job.state != "running")
    )
    times = clock(job.started, now), clock(job.end, now)
    return [job.id, str(job.gpus), listed(job.nodes) if job.nodes else "-", *times, sentence(note, now)]


def _waiting(job: JobView, now: Instant) -> list[str]:
    return [
        job.id,
        str(job.gpus),
        span(now - job.submitted),
        _start(job, now),
        sentence(job.reason or "", now),
    ]


def _start(job: JobView, now: Instant) -> str:
    if (start := job.start) is None:
        return "-"
    if start.earliest == start.latest:
        return clock(start.expected, now)
    return f"{clock(start.expected, now)} ({clock(start.earliest, now)} to {clock(start.latest, now)})"


def _entry(entry: AuditEntry, now: Instant) -> list[str]:
    unapplied = "shadow: not done" if entry.mode == "shadow" else "not confirmed"
    result = f"failed: {entry.error}" if entry.error else unapplied if entry.applied is None else "done"
    return [clock(entry.time, now), entry.action, _nodes(entry.nodes), entry.cause, result]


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
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in header:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return [Text(f"\n{title}", "bold"), table] if rows else []


def local(time: Instant) -> datetime:
    return datetime.fromtimestamp(time, UTC).astimezone()


def clock(time: Instant | None, now: Instant) -> str:
    """With as much of the date as it takes."""
    if time is None:
        return "-"
    moment, today = local(time), local(now)
    if moment.date() == today.date():
        return f"{moment:%H:%M}"
    return f"{moment:%b %d %H:%M}" if abs(time - now) < 180 * DAY else f"{moment:%Y-%m-%d %H:%M}"


def span(seconds: float) -> str:
    for name, unit, least in (("days", DAY, 2), ("h", HOUR, 1.5), ("min", MINUTE, 1.5)):
        if seconds >= least * unit:
            return f"{seconds / unit:,.{int(unit > MINUTE)}f} {name}"
    return f"{max(seconds, 0):.0f} s"


def ago(time: Instant | None, now: Instant) -> str:
    return "never" if time is None else f"{span(now - time)} ago"


def sentence(text: str, now: Instant) -> str:
    def shown(match: re.Match[str]) -> str:
        try:
            return clock(datetime.fromisoformat(match[0]).timestamp(), now)
        except ValueError:
            return match[0]

    return printable(_ISO.sub(shown, text))
