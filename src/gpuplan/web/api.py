"""The read-only JSON API, under /api/v1."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from pydantic import AwareDatetime

from gpuplan.config.documents import validate
from gpuplan.config.settings import Settings
from gpuplan.controller.estimates import estimate_job
from gpuplan.controller.status import views
from gpuplan.controller.status.overview import UnknownJobError, read_status
from gpuplan.controller.status.source import open_source
from gpuplan.forecast.estimates.request import EstimateRequest, Work
from gpuplan.forecast.priors.shape import Shape
from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant
from gpuplan.web.guard import CurrentViewer


class JobList(views.Versioned):
    """The jobs that run or wait."""

    jobs: list[views.JobView]


class AuditLog(views.Versioned):
    """Entries of the audit log, in time order."""

    entries: list[views.AuditEntry]


def api_routes(
    settings: Callable[[], Settings],
    clock: Callable[[], Instant],
    configuration_error: Callable[[], str | None],
) -> APIRouter:
    router = APIRouter(prefix="/api/v1")

    @router.get("/status")
    def status(viewer: CurrentViewer) -> views.Status:
        """The same as `gpuplan status --json`."""
        in_force = settings()
        return viewer.status(read_status(in_force, clock(), configuration_error()), in_force)

    @router.get("/jobs")
    def jobs(viewer: CurrentViewer, state: views.JobState | None = None, team: str | None = None) -> JobList:
        """The jobs that run or wait."""
        live = viewer.jobs(read_status(settings(), clock()).jobs)
        return JobList(jobs=[job for job in live if state in (None, job.state) and team in (None, job.team)])

    @router.get("/jobs/{id:path}", responses={404: {"description": "No job has this id."}})
    def job(viewer: CurrentViewer, id: str) -> views.JobDetail:
        """The same as `gpuplan explain --json`. The id may contain slashes."""
        with open_source(settings(), clock()) as source:
            try:
                return viewer.read_job(source, id)
            except UnknownJobError as error:
                raise HTTPException(404, str(error)) from None

    @router.get("/plan")
    def plan(viewer: CurrentViewer) -> views.PlanView:
        """The last cycle's plan, over the whole horizon. Before the first cycle, the answer is a 503."""
        with open_source(settings(), clock()) as source:
            return viewer.read_plan(source)

    @router.get("/audit")
    def audit(
        viewer: CurrentViewer,
        since: AwareDatetime | None = None,
        subject: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 200,
    ) -> AuditLog:
        """The newest entries, in time order. `subject` is a job's id or a service's name."""
        with open_source(settings(), clock()) as source:
            entries = viewer.read_audit(source, since.timestamp() if since else 0, subject, limit)
        return AuditLog(entries=entries)

    @router.get("/estimate")
    def estimate(
        viewer: CurrentViewer,
        method: str,
        params: str | None = None,
        tokens: str | None = None,
        tokens_in: str | None = None,
        tokens_out: str | None = None,
        details: Annotated[tuple[str, ...], Query(alias="set", description="Such as seq_len=4096.")] = (),
        gpu_type: Annotated[tuple[str, ...], Query(max_length=32)] = (),
        gpus: Annotated[tuple[int, ...], Query(max_length=32)] = (),
        price: float | None = None,
        team: str | None = None,
        shape: Annotated[str | None, Query(max_length=2000, description="As in the answer, in JSON.")] = None,
    ) -> dict[str, Any]:
        """The same as `gpuplan estimate --json`, with the same options. `shape` stands for a model's file."""
        if viewer.team is not None and team not in (None, viewer.team):
            raise HTTPException(403, f"This token learns only from the jobs of team {viewer.team}.")
        counts = {"tokens": tokens, "tokens_in": tokens_in, "tokens_out": tokens_out}
        given = dict(detail.partition("=")[::2] for detail in details)
        given |= {name: count for name, count in counts.items() if count is not None}
        try:
            work = Work.read(method, params, given, None if shape is None else _shape(shape))
            inquiry = EstimateRequest(work, gpu_type, gpus, price, viewer.team or team)
            return estimate_job(inquiry, settings(), clock, only_team=viewer.team).to_dict()
        except InputError as error:
            raise HTTPException(422, str(error)) from None

    return router


def _shape(text: str) -> Shape:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(
            "shape: is not JSON. Send the shape that `gpuplan estimate --json` prints."
        ) from None
    return validate(Shape, document, "shape")
