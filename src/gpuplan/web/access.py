"""Who may read the dashboard and the API."""

import os
import re
from base64 import b64decode
from ipaddress import ip_address

from gpuplan.config.settings import Settings
from gpuplan.config.web import TEAM_TOKEN_PREFIX, TOKEN_VARIABLE, webhook_address
from gpuplan.model.errors import InputError


def require_safe(settings: Settings) -> str | None:
    """Return the API token, if one is set. Raise if it is weak, or missing on a non-loopback host.

    A webhook's address that cannot be used is refused as well, so that `up` says so before it starts.
    """
    webhook_address()
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(settings.web.host):
        raise InputError(
            f"web.host: '{settings.web.host}' can be reached from other machines, so the API needs a token. "
            f"Set {TOKEN_VARIABLE} to one from `openssl rand -hex 32`, or listen on 127.0.0.1."
        )
    if token and not re.fullmatch(r"[!-~]{16,}", token):
        raise InputError(
            f"{TOKEN_VARIABLE}: needs at least 16 ASCII characters, with no spaces. "
            "Make one with `openssl rand -hex 32`."
        )
    if token.startswith(TEAM_TOKEN_PREFIX):
        raise InputError(
            f"{TOKEN_VARIABLE}: holds a team's token, which would then read everything. "
            "Give the server its own, from `openssl rand -hex 32`."
        )
    return token or None


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def names_loopback(host_header: str) -> bool:
    """Whether a Host header names this machine.

    A web page can point its own name at 127.0.0.1, but the browser then sends that name.
    """
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?", host_header)
    return match is not None and is_loopback(match[1] or match[2])


def token_in(authorization: str) -> str:
    """The header's bearer token, or any user's password, which is all that a browser can send."""
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() == "basic":
        try:
            return b64decode(given.strip(), validate=True).partition(b":")[2].decode()
        except ValueError:
            return ""
    return given.strip() if scheme.lower() == "bearer" else ""
