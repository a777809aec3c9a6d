"""Turning a template into a page of the dashboard, and the addresses that pages link to.

Links are relative, so that the dashboard also works under a proxy's prefix.
"""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import HTMLResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException

from gpuplan.controller.status.views import SOLVERS
from gpuplan.model.wording import counted, listed
from gpuplan.reports import formatting


def job_address(job_id: str) -> str:
    """The address of a job's page, from the root. Slashes stay, unless a browser would tidy them away."""
    is_tidy = {"", ".", ".."}.isdisjoint(job_id.split("/"))
    return f"jobs/{quote(job_id, safe='/' * is_tidy, errors='replace')}"


_PAGES = Environment(
    loader=ChoiceLoader([PackageLoader("gpuplan.web"), PackageLoader("gpuplan.reports")]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_PAGES.filters |= {"commas": "{:,}".format, "solver": SOLVERS.get, "counted": counted, "listed": listed}
_PAGES.filters |= {name: getattr(formatting, name) for name in ("ago", "clock", "local", "sentence", "span")}
_PAGES.globals["job_address"] = job_address


def render(request: Request, template: str, code: int = HTTPStatus.OK, /, **shown: Any) -> HTMLResponse:
    root = "../" * (request.scope["raw_path"].count(b"/") - 1) or "./"
    page = _PAGES.get_template(template).render(root=root, **shown)
    return HTMLResponse(page.encode(errors="replace"), code)


async def error_page(request: Request, error: HTTPException) -> Response:
    """The answer to a request that cannot be served: a page, or under /api the usual JSON."""
    if request.scope["path"].split("/")[1] == "api":
        return await http_exception_handler(request, error)
    status = HTTPStatus(error.status_code)
    detail = "" if error.detail == status.phrase else error.detail
    page = render(request, "error.html", status, code=status, detail=detail, path=request.scope["path"])
    page.headers.update(error.headers or {})
    return page
