"""The dashboard's two pages, the overview and the queue. Each says what it can if the database is down."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from gpuplan.config.settings import Settings
from gpuplan.controller.status.dashboard import DashboardData, read_dashboard
from gpuplan.controller.status.overview import read_basic_status, read_status, status_of
from gpuplan.controller.status.source import NotStartedError, open_source
from gpuplan.controller.status.views import MODES, SOLVERS, Accuracy, JobView, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.model.wording import listed
from gpuplan.reports import formatting
from gpuplan.reports.formatting import ago, span
from gpuplan.reports.plan_chart import plan_chart
from gpuplan.web.service_chart import service_chart

JOBS_ON_A_PAGE = 100
# A replan or a sample is overdue after this many of its intervals.
MISSED_ROUNDS = 2

_PAGES = Environment(
    loader=ChoiceLoader([PackageLoader("gpuplan.web"), PackageLoader("gpuplan.reports")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_PAGES.filters |= {"commas": "{:,}".format, "solver": SOLVERS.get}
_PAGES.filters |= {name: getattr(formatting, name) for name in ("ago", "clock", "local", "sentence", "span")}


def page_routes(
    settings: Callable[[], Settings],
    clock: Callable[[], Instant],
    configuration_error: Callable[[], str | None],
) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def overview(by: str = "") -> HTMLResponse:
        return _overview(settings(), clock(), configuration_error(), by)

    @router.get("/queue")
    def queue(q: str = "", page: int = 1) -> HTMLResponse:
        return _queue(settings(), clock(), configuration_error(), q, page)

    return router


def _overview(settings: Settings, now: Instant, configuration_error: str | None, by: str) -> HTMLResponse:
    try:
        with open_source(settings, now) as source:
            status, data = status_of(source, configuration_error), read_dashboard(source)
    except NotStartedError:
        status, data = read_basic_status(settings, now, configuration_error), DashboardData()
    except GpuplanError as error:
        return _unavailable(settings, now, configuration_error, error)
    layout = data.layout
    seconds = layout.step_seconds if layout else settings.step_seconds
    return _render(
        "overview.html",
        settings,
        status,
        data=data,
        tiles=_tiles(settings, status, data),
        plan=layout and plan_chart(layout, by, now),
        services={name: service_chart(timeline, seconds) for name, timeline in data.timelines.items()},
        imported={name: service_chart(timeline, seconds) for name, timeline in data.imported_demand.items()},
    )


def _queue(
    settings: Settings, now: Instant, configuration_error: str | None, query: str, page: int
) -> HTMLResponse:
    try:
        status = read_status(settings, now, configuration_error)
    except GpuplanError as error:
        return _unavailable(settings, now, configuration_error, error)
    terms = query.casefold().split()
    found = [job for job in status.jobs if all(term in _text_of(job) for term in terms)]
    found.sort(key=lambda job: (job.id != query, job.started is not None))
    pages = max(1, math.ceil(len(found) / JOBS_ON_A_PAGE))
    page = min(max(1, page), pages)
    jobs = found[(page - 1) * JOBS_ON_A_PAGE : page * JOBS_ON_A_PAGE]
    counts = {"found": _count(found), "total": _count(status.jobs)}
    shown = {"query": query, "jobs": jobs, "page": page, "pages": pages, **counts}
    return _render("queue.html", settings, status, **shown)


def _count(jobs: list[JobView]) -> int:
    return sum(1 + job.unlisted for job in jobs)


def _text_of(job: JobView) -> str:
    fields = job.id, job.name, job.user, job.team, job.queue, job.state.replace("_", " "), job.reason
    return " ".join(filter(None, (*fields, *job.nodes))).casefold()


def _unavailable(
    settings: Settings, now: Instant, configuration_error: str | None, error: GpuplanError
) -> HTMLResponse:
    status = read_basic_status(settings, now, configuration_error)
    page = _render("unavailable.html", settings, status, error=error, tiles=_tiles(settings, status, None))
    page.status_code = 503
    return page


def _render(template: str, settings: Settings, status: Status, **shown: Any) -> HTMLResponse:
    servers = {"Prefect": settings.prefect, "MLflow": settings.mlflow}
    # Prefect is configured by the address of its API, which lies under that of its pages.
    links = {
        name: (server.url or f"http://127.0.0.1:{server.port}").rstrip("/").removesuffix("/api")
        for name, server in servers.items()
    }
    page = _PAGES.get_template(template).render(status=status, now=status.time, links=links, **shown)
    return HTMLResponse(page.encode(errors="replace"))


class Tile(NamedTuple):
    """One of the boxes at the top of the overview, which say whether the plan can be trusted."""

    name: str
    value: str
    note: str
    tone: Literal["good", "bad", "plain"] = "plain"


def _tiles(settings: Settings, status: Status, data: DashboardData | None) -> list[Tile]:
    """`data` is None while the database is down."""
    basic = [_mode(status), _planner(status), _watchdog(status)]
    if status.configuration_error:
        basic.insert(0, Tile("Configuration", "Broken", "The last good one is in force.", "bad"))
    if data is None or data.layout is None:
        return basic
    accuracy = [_accuracy(measured, status.time) for measured in data.accuracy]
    unmeasured = Tile("Forecast accuracy", "Not measured", "Each replan checks it, after a first retrain.")
    planning = [_replan(settings, status), _gap(status), _freshness(settings, status, data)]
    return basic + planning + (accuracy or [unmeasured])


def _mode(status: Status) -> Tile:
    applied = [f"{queue.name} is {queue.handling}" for queue in status.queues if queue.mode == "apply"]
    note = f"Queue {listed(applied)}." if applied else MODES[status.mode]
    return Tile("Mode", status.mode.capitalize(), note)


def _planner(status: Status) -> Tile:
    heartbeat = status.planner
    if failing := status.failing:
        note = f"{failing.count:,} cycles in a row, the first {ago(failing.since, status.time)}."
        return Tile("Planner", "Failing", note, "bad")
    if heartbeat.last_beat is None:
        return Tile("Planner", "Not started", "It has never run.")
    note = f"Last heard {ago(heartbeat.last_beat, status.time)}."
    if heartbeat.alive:
        return Tile("Planner", "Running", note, "good")
    return Tile("Planner", "Silent", note, "bad")


def _watchdog(status: Status) -> Tile:
    heartbeat = status.watchdog
    if heartbeat.alive:
        return Tile("Watchdog", "Watching", f"Last heard {ago(heartbeat.last_beat, status.time)}.", "good")
    if status.synthetic or status.mode not in ("apply", "paused"):
        return Tile("Watchdog", "Not needed", "gpuplan holds no real jobs.")
    return Tile("Watchdog", "Silent", "Nothing would release held jobs. Run `gpuplan watchdog`.", "bad")


def _replan(settings: Settings, status: Status) -> Tile:
    every = f"every {span(settings.replan_seconds)}"
    if status.solve is None:
        return Tile("Last replan", "None yet", f"A full solve is due {every}.")
    when = ago(status.solve, status.time)
    if status.time - status.solve > MISSED_ROUNDS * settings.replan_seconds:
        return Tile("Last replan", when, f"Overdue: it should run {every}.", "bad")
    return Tile("Last replan", when, f"A full solve runs {every}.", "good")


def _gap(status: Status) -> Tile:
    if status.gap is None:
        return Tile("Solver gap", "Unknown", "No full solve has given a bound.")
    note = "From a bound that no plan can beat."
    return Tile("Solver gap", f"at most {status.gap:.1%}", note)


def _freshness(settings: Settings, status: Status, data: DashboardData) -> Tile:
    now, timeout = status.time, MISSED_ROUNDS * max(settings.step_seconds, settings.replan_seconds)
    seen = f"The cluster was seen {ago(status.cycle, now)}."
    if status.cycle is None or now - status.cycle > timeout:
        return Tile("Data", "Stale", seen, "bad")
    for service in status.services:
        newest = data.last_demand.get(service.name)
        if newest is None:
            return Tile("Data", "Stale", f"{service.name} has no demand samples.", "bad")
        if not service.demand_known or now - newest > timeout:
            return Tile("Data", "Stale", f"{service.name}'s demand was seen {ago(newest, now)}.", "bad")
    return Tile("Data", "Fresh", seen, "good")


def _accuracy(measured: Accuracy, now: Instant) -> Tile:
    name, checked = f"{measured.forecaster.capitalize()} forecasts", f"Checked {ago(measured.time, now)}."
    if measured.miss is None or measured.p90_coverage is None:
        return Tile(name, "Too early to tell", f"No outcomes since their trial. {checked}")
    trial = f" (trial: {measured.trial_miss})" if measured.trial_miss else ""
    note = f"Typical miss: {measured.miss}{trial}. {measured.p90_coverage:.0%} within P90. {checked}"
    if measured.drifted is None:
        return Tile(name, "Too early to tell", note)
    return Tile(name, "Drifted", note, "bad") if measured.drifted else Tile(name, "No drift", note, "good")
