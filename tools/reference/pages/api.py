"""The HTTP routes and their JSON, from the OpenAPI schema that the server itself gives."""

import os
from unittest.mock import patch

from gpuplan.config.settings import Settings
from gpuplan.controller.status.viewer import Viewer
from gpuplan.web.api_reference import Field, Route, documents, routes
from gpuplan.web.app import create_app
from tools.reference.markdown import blocks, details, table


def page() -> str:
    settings = Settings.model_validate({"nodes": [{"name": "node", "count": 1, "gpus": 1}]})
    with patch.dict(os.environ, clear=True):  # The server checks any token that is set.
        schema = create_app(lambda: settings).openapi()
    return blocks(
        "# HTTP API",
        "The [dashboard's server](../guides/monitor.md) also answers these routes, which only read. Times "
        "are ISO 8601 in UTC. An error has a `detail`, and a database that is down gives a 503.",
        "## Access",
        "If the server has a token, send one as `Authorization: Bearer TOKEN`. A missing, wrong or revoked "
        "token gets a 401, and a team's token gets a 403 on a route that is closed to it.",
        details(Viewer),
        "## Routes",
        *map(_route, routes(schema)),
        "## Documents",
        *(
            blocks(f"### {each.name}", each.description, _fields("Field", each.fields))
            for each in documents(schema)
        ),
    )


def _route(route: Route) -> str:
    return blocks(
        f"### {route.method} {route.path}",
        route.description,
        _fields("Parameter", route.parameters),
        _fields("Answer", route.answers),
    )


def _fields(heading: str, fields: list[Field]) -> str:
    rows = [
        (f"`{f.name}`", f"[{f.type}](#{f.document.lower()})" if f.document else f.type, f.note)
        for f in fields
    ]
    return table((heading, "Type", "Notes"), rows) if rows else ""
