"""Turning a template into a page of the dashboard, and the addresses that pages link to.

Links are relative, so that the dashboard also works under a proxy's prefix.
"""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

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


def refusal(request: Request, code: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Why a request is not served: a page for a browser or a wrong address, and JSON under /api."""
    status, path = HTTPStatus(code), request.scope["path"]
    wants_page = status == HTTPStatus.NOT_FOUND or "text/html" in request.headers.get("accept", "")
    if f"{path}/".startswith("/api/") or not wants_page:
        return JSONResponse({"detail": detail}, code, headers)
    page = render(request, "error.html", code, code=status, detail=detail, path=path)
    page.headers.update(headers or {})
    return page
