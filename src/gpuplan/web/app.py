"""The application: its guards, its probes, the API and the dashboard."""

import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from gpuplan.config.settings import Settings
from gpuplan.model.errors import GpuplanError
from gpuplan.model.units import Instant
from gpuplan.web.api import api_routes
from gpuplan.web.dashboard import page_routes
from gpuplan.web.guard import guard
from gpuplan.web.health import Health, read_health
from gpuplan.web.metrics import read_metrics
from gpuplan.web.rendering import refusal


def create_app(
    settings: Callable[[], Settings],
    clock: Callable[[], Instant] = time.time,
    configuration_error: Callable[[], str | None] = lambda: None,
) -> FastAPI:
    """Build the application. The database may be down.

    `settings` gives the configuration in force, and `configuration_error` then gives its file's fault.
    """
    # FastAPI's own documentation pages load their scripts from another host.
    app = FastAPI(title="gpuplan", version="1", docs_url=None, redoc_url=None)
    guard(app, settings)
    app.include_router(api_routes(settings, clock, configuration_error))
    app.include_router(page_routes(settings, clock, configuration_error))
    app.mount("/static", StaticFiles(packages=[("gpuplan.web", "static"), ("gpuplan.reports", "static")]))

    @app.get("/health", responses={503: {"model": Health}})
    def health(response: Response) -> Health:
        """Whether gpuplan is well. The answer is a 503 unless every part is. It needs no token."""
        found = read_health(settings(), clock(), configuration_error())
        response.status_code = 200 if found.is_well else 503
        return found

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """The metrics, for Prometheus. It also answers while the database is down."""
        gauges = read_metrics(settings(), clock(), configuration_error())
        return Response(generate_latest(gauges), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        return refusal(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(GpuplanError)
    def unavailable(request: Request, error: GpuplanError) -> Response:
        return JSONResponse({"detail": request.state.viewer.error_text(error)}, 503)

    return app
