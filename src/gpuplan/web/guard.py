"""The check of every request: its host, its token, and whether its route is open to a team.

A route is closed to a team's token unless it asks who is viewing. One that asks must show only what the
`Viewer` gives it:

    @router.get("/queue")
    def queue(viewer: CurrentViewer) -> HTMLResponse:
        status = viewer.status(read_status(settings, now), settings)
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from hmac import compare_digest
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from gpuplan.config.settings import Settings
from gpuplan.config.web import TEAM_TOKEN_PREFIX, TOKEN_VARIABLE
from gpuplan.controller.status.source import NotStartedError, open_source
from gpuplan.controller.status.viewer import Viewer
from gpuplan.model.errors import GpuplanError
from gpuplan.storage.tokens import find_token
from gpuplan.web.access import is_loopback, names_loopback, require_safe, token_in
from gpuplan.web.rendering import refusal

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
NO_TOKEN = (
    f"Send the header 'Authorization: Bearer TOKEN', with the server's {TOKEN_VARIABLE} or a team's token. "
    "In a browser, give it as the password, with any user name."
)
OPEN_SERVER = (
    "This server shows everything to whoever sends no token, so it cannot limit a team. "
    f"Its operator must start it with {TOKEN_VARIABLE} set."
)
CLOSED = "A team's token does not open this address. See /queue, or /api/v1/status."


def viewer_of(request: Request) -> Viewer:
    """Who is viewing. Asking opens this request to a team's token."""
    request.state.is_open_to_teams = True
    viewer: Viewer = request.state.viewer
    return viewer


CurrentViewer = Annotated[Viewer, Depends(viewer_of)]


class _RefusedError(Exception):
    def __init__(self, code: int, detail: str) -> None:
        self.code, self.detail = code, detail

    def headers(self, request: Request) -> dict[str, str]:
        # A page whose token was revoked says so itself. A browser's login box would hold up its refresh.
        is_refresh = "x-requested-with" in request.headers and "authorization" in request.headers
        asks_for_login = self.code == 401 and not is_refresh
        return HEADERS | ({"WWW-Authenticate": 'Basic realm="gpuplan"'} if asks_for_login else {})


def guard(app: FastAPI, settings: Callable[[], Settings]) -> None:
    operators_token, is_local = require_safe(settings()), is_loopback(settings().web.host)

    async def identify(request: Request) -> Viewer:
        if is_local and not names_loopback(request.headers.get("host", "")):
            raise _RefusedError(400, "The Host header must be localhost or a loopback address.")
        if request.scope["path"] == "/health":
            return Viewer()
        given = token_in(request.headers.get("authorization", ""))
        if given.startswith(TEAM_TOKEN_PREFIX):
            if not operators_token:
                raise _RefusedError(403, OPEN_SERVER)
            return Viewer(await run_in_threadpool(lambda: _team_of(settings(), given)))
        if operators_token and not compare_digest(given.encode(), operators_token.encode()):
            raise _RefusedError(401, NO_TOKEN)
        return Viewer()

    @app.middleware("http")
    async def check(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            viewer = request.state.viewer = await identify(request)
        except _RefusedError as error:
            return refusal(request, error.code, error.detail, error.headers(request))
        path = request.scope["path"]
        request.state.is_open_to_teams = path == app.openapi_url or path.startswith("/static/")
        # Only an answer can be withheld, so a team may not ask for anything that could have an effect.
        response = await proceed(request) if viewer.team is None or request.method == "GET" else None
        if response is None or not (viewer.team is None or _may_show_a_team(request, response)):
            response = refusal(request, 403, CLOSED)
        response.headers.update(HEADERS)
        return response


def _may_show_a_team(request: Request, response: Response) -> bool:
    # Where no route matches, the router itself says so, or redirects to mend a final slash.
    is_from_router = "endpoint" not in request.scope and response.status_code in (307, 404)
    return bool(request.state.is_open_to_teams) or is_from_router


def _team_of(settings: Settings, secret: str) -> str:
    try:
        with suppress(NotStartedError), open_source(settings, 0) as source:
            if token := find_token(source.journal, secret):
                return token.team
    except GpuplanError:  # Its message is not for someone who is still unknown.
        raise _RefusedError(503, "The token cannot be checked while the database is down.") from None
    raise _RefusedError(401, "This team's token is not known, or was revoked. Ask an operator for a new one.")
