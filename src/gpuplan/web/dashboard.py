"""The dashboard's pages: the overview, the queue, each job, and the API's reference."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse

from gpuplan.config.settings import Settings
from gpuplan.controller.status.dashboard import DashboardData, read_dashboard, read_experiment
from gpuplan.controller.status.job_history import read_attempts, read_run_time
from gpuplan.controller.status.overview import UnknownJobError, read_basic_status, read_job, status_of
from gpuplan.controller.status.source import NotStartedError, StatusSource, open_source
from gpuplan.controller.status.terminal import CONTROLS
from gpuplan.controller.status.views import JobView, Status
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.reports.plan_chart import plan_chart
from gpuplan.web import api_reference
from gpuplan.web.rendering import render
from gpuplan.web.search import search
from gpuplan.web.service_chart import service_chart
from gpuplan.web.tiles import health_tiles

JOBS_ON_A_PAGE = 100
# Without this, a browser that has never seen MLflow is shown its empty pages for language-model traces.
MLFLOW_RUNS = "workflowType=machine_learning"


@dataclass(frozen=True, slots=True)
class Visit:
    """One request for a page, with the status to show. There is no `source` without a database."""

    request: Request
    settings: Settings
    status: Status
    source: StatusSource | None

    def page(self, template: str, code: int = HTTPStatus.OK, /, **shown: Any) -> HTMLResponse:
        around = {"status": self.status, "now": self.status.time, "links": self._links()}
        return render(self.request, template, code, **around, is_paused=self._is_paused, **shown)

    def _is_paused(self, job: JobView) -> bool:
        """Whether only `gpuplan resume` can let it start. A pause does not stop a cluster manager."""
        is_held = self.status.synthetic or job.queue in self.settings.held_queues
        return self.status.mode == "paused" and is_held and job.control in ("apply", "shadow")

    def _links(self) -> dict[str, str]:
        prefect, mlflow = (
            (server.url or f"http://127.0.0.1:{server.port}").rstrip("/")
            for server in (self.settings.prefect, self.settings.mlflow)
        )
        experiment = self.source and read_experiment(self.source)
        runs = f"/{experiment}/runs" if experiment else ""
        # Prefect is configured by the address of its API, which lies under that of its pages.
        return {
            "Prefect": prefect.removesuffix("/api"),
            "MLflow": f"{mlflow}/#/experiments{runs}?{MLFLOW_RUNS}",
        }


def page_routes(
    settings: Callable[[], Settings],
    clock: Callable[[], Instant],
    configuration_error: Callable[[], str | None],
) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def serve(request: Request, page: Callable[[Visit], HTMLResponse], in_brief: bool) -> HTMLResponse:
        """The page, or else what can be said while the database is down."""
        current, now, fault = settings(), clock(), configuration_error()
        try:
            with ExitStack() as stack:
                source = None
                with suppress(NotStartedError):
                    source = stack.enter_context(open_source(current, now))
                if source and in_brief:
                    source = source.in_brief()
                status = status_of(source, fault) if source else read_basic_status(current, now, fault)
                return page(Visit(request, current, status, source))
        except GpuplanError as error:
            status = read_basic_status(current, now, fault)
            shown = {"error": error, "tiles": health_tiles(current, status, None)}
            visit = Visit(request, current, status, None)
            return visit.page("unavailable.html", HTTPStatus.SERVICE_UNAVAILABLE, **shown)

    @router.get("/")
    def overview(request: Request, by: str = "") -> HTMLResponse:
        # Only the whole cycle names every job in the plan.
        return serve(request, lambda visit: _overview(visit, by), in_brief=by != "gpu")

    @router.get("/queue")
    def queue(request: Request, q: str = "", page: str = "") -> HTMLResponse:
        return serve(request, lambda visit: _queue(visit, q, page), in_brief=False)

    @router.get("/jobs/{id:path}")
    def job(request: Request, id: str) -> HTMLResponse:
        return serve(request, lambda visit: _job(visit, id), in_brief=False)

    @router.get("/docs")
    def docs(request: Request) -> HTMLResponse:
        schema = request.app.openapi()
        shown = {"routes": api_reference.routes(schema), "documents": api_reference.documents(schema)}
        return render(request, "docs.html", **shown)

    return router


def _overview(visit: Visit, by: str) -> HTMLResponse:
    data = read_dashboard(visit.source) if visit.source else DashboardData()
    layout = data.layout
    seconds = layout.step_seconds if layout else visit.settings.step_seconds
    return visit.page(
        "overview.html",
        data=data,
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
    if source := visit.source:
        with suppress(UnknownJobError):
            detail = read_job(source, job_id)
            return visit.page(
                "job.html",
                job=detail.job,
                audit=detail.audit,
                controls=CONTROLS,
                run_time=read_run_time(source, detail.job),
                attempts=read_attempts(source, detail.job),
            )
    similar = search(visit.status.jobs, job_id)[:5]
    return visit.page("unknown_job.html", HTTPStatus.NOT_FOUND, id=job_id, similar=similar)
