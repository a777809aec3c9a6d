"""A client of the API, for the commands that run on a machine with no installation."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from gpuplan.config.connections import split_url
from gpuplan.config.web import TOKEN_VARIABLE
from gpuplan.integrations.http_client import http_client
from gpuplan.model.errors import GpuplanError, InputError, OutageError
from gpuplan.model.wording import printable
from gpuplan.web.access import is_loopback

ModelT = TypeVar("ModelT", bound=BaseModel)

EXAMPLE = "https://gpuplan.example.org"
# An estimate may have to load a model first.
TIMEOUT = httpx.Timeout(120, connect=10)


def job_route(job_id: str) -> str:
    # An id of dots must not be taken for a step up the path.
    return f"jobs/{quote(job_id, safe='', errors='replace').replace('.', '%2E')}"


def fetch(
    address: str, route: str, kind: type[ModelT], query: Mapping[str, Any] | None = None
) -> tuple[ModelT, Any]:
    """One route's answer, as a model and as the JSON that was sent, which may have newer fields."""
    base = _base_of(address)
    response = _get(base, route, {name: x for name, x in (query or {}).items() if x is not None})
    try:
        document = response.json()
    except (ValueError, RecursionError):
        document = None
    fields = document if isinstance(document, dict) else {}
    if response.status_code != 200:
        raise _refusal(base, response, fields.get("detail"))
    if "version" not in fields:
        raise _not_gpuplan(base, "something else")
    try:
        return kind.model_validate(document), document
    except ValidationError:
        raise GpuplanError(
            f"{base}: its answer is not understood. Check that it is gpuplan, of the same release."
        ) from None


def client_for(url: str) -> httpx.Client:
    """An HTTP client with the environment's proxy and certificates, unless the address is local."""
    is_local = is_loopback(urlsplit(url).hostname or "")  # No proxy could reach it.
    return http_client(trust_env=not is_local)


def _base_of(address: str) -> str:
    try:
        parts = split_url(address.strip(), ("http", "https"), EXAMPLE)
    except ValueError:
        parts = None
    if parts and "@" in parts.netloc:
        raise InputError(f"--api: holds a login. Take it out, and set {TOKEN_VARIABLE}.")
    if not (parts and parts.hostname) or parts.query or parts.fragment:
        raise InputError(f"--api: is not a web address. Write it like {EXAMPLE} or http://127.0.0.1:8470.")
    return parts.geturl().rstrip("/").removesuffix("/api/v1")


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(f"{TOKEN_VARIABLE}: a token has only ASCII characters, and no spaces. Set it again.")
    return token


def _get(base: str, route: str, query: Mapping[str, Any]) -> httpx.Response:
    headers = {"Accept": "application/json"} | ({"Authorization": f"Bearer {_token()}"} if _token() else {})
    try:
        with client_for(base) as client:
            return client.get(f"{base}/api/v1/{route}", params=query, headers=headers, timeout=TIMEOUT)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = "it took too long" if isinstance(error, httpx.TimeoutException) else str(error).rstrip(".")
        raise OutageError(
            printable(f"{base}: no answer ({cause}). Check the address, and that `gpuplan up` runs there.")
        ) from None


def _refusal(base: str, response: httpx.Response, detail: object) -> GpuplanError:
    code = response.status_code
    if response.has_redirect_location:  # Following it could hand the token to another server.
        target = printable(response.headers["location"][:200]).partition("/api/v1/")[0]
        return GpuplanError(f"{base}: redirects to {target}. If that is gpuplan, use that address.")
    if code == 401:
        fault = f"refused the token in {TOKEN_VARIABLE}" if _token() else f"needs a token in {TOKEN_VARIABLE}"
        return GpuplanError(f"{base}: {fault}. An operator makes one with `gpuplan token create TEAM`.")
    said = printable(str(detail or ""))[:1000]
    if (code == 404 and said.startswith("No job")) or (code == 422 and said):
        return InputError(said)
    if said and code in (400, 403, 503):
        return GpuplanError(f"{base}: {said}")
    if response.is_server_error:
        return OutageError(f"{base}: answered with status {code}. Try again, or tell its operator.")
    return _not_gpuplan(base, f"status {code}")


def _not_gpuplan(base: str, answer: str) -> GpuplanError:
    return GpuplanError(
        f"{base}: is not gpuplan's API, since it answered with {answer}. Use the dashboard's address."
    )
