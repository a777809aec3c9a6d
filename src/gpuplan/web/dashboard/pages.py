"""The dashboard's routes. Each page says what it can while the database is down."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.units import Instant
from gpuplan.reporting import status_words as words
from gpuplan.reporting.status import JobView, Status
from gpuplan.runtime.status.board import Board, read_board
from gpuplan.runtime.status.overview import read_status, read_vitals, status_of
from gpuplan.runtime.status.source import NotStartedError, open_source
from gpuplan.web.dashboard.health import tiles
from gpuplan.web.dashboard.plan_picture import draw_plan
from gpuplan.web.dashboard.service_picture import draw_service

STATIC = Path(__file__).with_name("static")
JOBS_ON_A_PAGE = 100
_PAGES = Environment(
    loader=PackageLoader("gpuplan.web.dashboard"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_PAGES.filters |= {name: getattr(words, name) for name in ("ago", "clock", "local", "sentence", "span")}
_PAGES.filters["commas"] = "{:,}".format


def page_routes(settings: Callable[[], Settings], clock: Callable[[], Instant]) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    def overview(by: str = "") -> HTMLResponse:
        return _overview(settings(), clock(), by)

    @router.get("/queue")
    def queue(q: str = "", page: int = 1) -> HTMLResponse:
        return _queue(settings(), clock(), q, page)

    return router


def _overview(settings: Settings, now: Instant, by: str) -> HTMLResponse:
    try:
        with open_source(settings, now) as source:
            status, board = status_of(source), read_board(source)
    except NotStartedError:
        status, board = read_vitals(settings, now), Board()
    except GpuplanError as error:
        return _unavailable(settings, now, error)
    layout = board.layout
    seconds = layout.step_seconds if layout else settings.step_seconds
    return _render(
        "overview.html",
        settings,
        status,
        board=board,
        tiles=tiles(settings, status, board),
        plan=layout and draw_plan(layout, by, now),
        services={name: draw_service(course, seconds) for name, course in board.courses.items()},
        imported={name: draw_service(course, seconds) for name, course in board.imported_demand.items()},
    )


def _queue(settings: Settings, now: Instant, query: str, page: int) -> HTMLResponse:
    try:
        status = read_status(settings, now)
    except GpuplanError as error:
        return _unavailable(settings, now, error)
    terms = query.casefold().split()
    found = [job for job in status.jobs if all(term in _text_of(job) for term in terms)]
    found.sort(key=lambda job: (job.id != query, job.started is not None))
    pages = max(1, math.ceil(len(found) / JOBS_ON_A_PAGE))
    page = min(max(1, page), pages)
    jobs = found[(page - 1) * JOBS_ON_A_PAGE : page * JOBS_ON_A_PAGE]
    shown = {"query": query, "found": len(found), "jobs": jobs, "page": page, "pages": pages}
    return _render("queue.html", settings, status, **shown)


def _text_of(job: JobView) -> str:
    fields = job.id, job.name, job.user, job.team, job.queue, job.state.replace("_", " "), job.reason
    return " ".join(filter(None, (*fields, *job.nodes))).casefold()


def _unavailable(settings: Settings, now: Instant, error: GpuplanError) -> HTMLResponse:
    status = read_vitals(settings, now)
    page = _render("unavailable.html", settings, status, error=error, tiles=tiles(settings, status, None))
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
