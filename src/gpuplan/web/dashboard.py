"""The dashboard's pages: the overview, the queue, each job, and the API's reference."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from gpuplan.config.settings import Settings
from gpuplan.controller.status.dashboard import DashboardData, read_dashboard, read_experiment
from gpuplan.controller.status.job_history import read_attempts, read_run_time
from gpuplan.controller.status.links import mlflow_page, prefect_page
from gpuplan.controller.status.overview import UnknownJobError, read_basic_status, status_of
from gpuplan.controller.status.source import NotStartedError, StatusSource, open_source
from gpuplan.controller.status.terminal import CONTROLS
from gpuplan.controller.status.viewer import Viewer
from gpuplan.controller.status.views import JobView, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.reports.plan_chart import plan_chart
from gpuplan.web import api_reference
from gpuplan.web.guard import CurrentViewer
from gpuplan.web.rendering import render
from gpuplan.web.search import search
from gpuplan.web.service_chart import service_chart
from gpuplan.web.tiles import health_tiles

JOBS_ON_A_PAGE = 100
MOST_RUNNING, MOST_WAITING, MOST_SIMILAR = 8, 5, 5


@dataclass(frozen=True, slots=True)
class Visit:
    """One request for a page, with the status as its viewer may see it.

    `source` holds every team's data, and is None without a database.
    """

    request: Request
    settings: Settings
    viewer: Viewer
    status: Status
    source: StatusSource | None

    def page(self, template: str, code: int = HTTPStatus.OK, /, **shown: Any) -> HTMLResponse:
        # What a template is given lives until a full garbage collection, so it gets no whole queue.
        status, team = self.status.model_copy(update={"jobs": []}), self.viewer.team
        around = {"status": status, "now": status.time, "team": team}
        links, is_paused = self._links() if team is None else {}, partial(_is_paused, self.settings, status)
        return render(self.request, template, code, **around, links=links, is_paused=is_paused, **shown)

    def _links(self) -> dict[str, str]:
        experiment = read_experiment(self.source) if self.source else None
        return {"Prefect": prefect_page(self.settings), "MLflow": mlflow_page(self.settings, experiment)}


def page_routes(
    settings: Callable[[], Settings],
    clock: Callable[[], Instant],
    configuration_error: Callable[[], str | None],
) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def serve(
        request: Request, viewer: Viewer, page: Callable[[Visit], Response], in_brief: bool
    ) -> Response:
        """The page, or else what can be said while the database is down.

        With `in_brief`, the visit's status lists only the head of a long queue.
        """
        current, now, fault = settings(), clock(), configuration_error()

        def visit(source: StatusSource | None) -> Visit:
            if source:
                status = status_of(source.in_brief if in_brief else source, fault)
            else:
                status = read_basic_status(current, now, fault)
            return Visit(request, current, viewer, viewer.status(status, current), source)

        try:
            with suppress(NotStartedError), open_source(current, now) as source:
                return page(visit(source))
            return page(visit(None))
        except GpuplanError as error:
            return _unavailable(visit(None), error)

    @router.get("/")
    def overview(request: Request, viewer: CurrentViewer, by: str = "") -> Response:
        if viewer.team is not None:
            return RedirectResponse("queue")
        return serve(request, viewer, lambda visit: _overview(visit, by), in_brief=True)

    @router.get("/queue")
    def queue(request: Request, viewer: CurrentViewer, q: str = "", page: str = "") -> Response:
        return serve(request, viewer, lambda visit: _queue(visit, q, page), in_brief=False)

    @router.get("/jobs/{id:path}")
    def job(request: Request, viewer: CurrentViewer, id: str) -> Response:
        return serve(request, viewer, lambda visit: _job(visit, id), in_brief=True)

    @router.get("/docs")
    def docs(request: Request, _: CurrentViewer) -> Response:
        schema = request.app.openapi()
        shown = {"routes": api_reference.routes(schema), "documents": api_reference.documents(schema)}
        return render(request, "docs.html", **shown)

    return router


def _is_paused(settings: Settings, status: Status, job: JobView) -> bool:
    """Whether only `gpuplan resume` can let it start. A pause does not stop a cluster manager."""
    is_held = status.synthetic or job.queue in settings.held_queues
    return status.mode == "paused" and is_held and job.control in ("apply", "shadow")


def _overview(visit: Visit, by: str) -> HTMLResponse:
    data = DashboardData()
    if source := visit.source:
        # Only the whole cycle names every job in the plan.
        data = read_dashboard(source if by == "gpu" else source.in_brief)
    layout = data.layout
    seconds = layout.step_seconds if layout else visit.settings.step_seconds
    running = [job for job in visit.status.jobs if job.started is not None]
    return visit.page(
        "overview.html",
        data=data,
        running=running[:MOST_RUNNING],
        running_jobs=len(running),
        running_gpus=sum(job.gpus for job in running),
        waiting=[job for job in visit.status.jobs if job.started is None][:MOST_WAITING],
        tiles=health_tiles(visit.settings, visit.status, data),
        plan=layout and plan_chart(layout, by, visit.status.time),
        services={name: service_chart(timeline, seconds) for name, timeline in data.timelines.items()},
        imported={name: service_chart(timeline, seconds) for name, timeline in data.imported_demand.items()},
    )


def _queue(visit: Visit, query: str, asked_page: str) -> HTMLResponse:
    found = search(visit.status.jobs, query)
    pages = max(1, math.ceil(len(found) / JOBS_ON_A_PAGE))
    page = 1
    with suppress(ValueError):
        page = min(max(1, int(asked_page)), pages)
    jobs = found[(page - 1) * JOBS_ON_A_PAGE : page * JOBS_ON_A_PAGE]
    counts = {"found": _count(found), "total": _count(visit.status.jobs)}
    return visit.page("queue.html", query=query, jobs=jobs, page=page, pages=pages, **counts)


def _count(jobs: list[JobView]) -> int:
    return sum(1 + job.unlisted for job in jobs)


def _job(visit: Visit, job_id: str) -> HTMLResponse:
    similar = []
    if source := visit.source:
        with suppress(UnknownJobError):
            detail = visit.viewer.read_job(source, job_id)
            return visit.page(
                "job.html",
                job=detail.job,
                audit=detail.audit,
                controls=CONTROLS,
                run_time=read_run_time(source, detail.job),
                attempts=read_attempts(source, detail.job),
            )
        similar = search(visit.viewer.jobs(status_of(source).jobs), job_id)[:MOST_SIMILAR]
    return visit.page("unknown_job.html", HTTPStatus.NOT_FOUND, id=job_id, similar=similar)


def _unavailable(visit: Visit, error: GpuplanError) -> HTMLResponse:
    told = visit.viewer.error_text(error)
    tiles = health_tiles(visit.settings, visit.status, None)
    return visit.page("unavailable.html", HTTPStatus.SERVICE_UNAVAILABLE, error=told, tiles=tiles)
