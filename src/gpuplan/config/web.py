"""The settings of the dashboard, the API and the webhook."""

import os
from contextlib import suppress
from typing import Any, Literal, TypeAlias, get_args

from pydantic import model_validator

from gpuplan.config.connections import Port, split_url
from gpuplan.config.documents import Schema
from gpuplan.model.errors import InputError

TOKEN_VARIABLE = "GPUPLAN_API_TOKEN"
TEAM_TOKEN_PREFIX = "gpuplan_team_"
WEBHOOK_VARIABLE = "GPUPLAN_WEBHOOK_URL"

Topic: TypeAlias = Literal["stopped", "cannot_start", "budget", "alert"]


class WebSettings(Schema):
    """Where the dashboard and the read-only API listen."""

    host: str = "127.0.0.1"
    """The address to listen on. On any but a loopback address, the server refuses to start without a token in
    `GPUPLAN_API_TOKEN`. It speaks plain HTTP, so put a TLS proxy in front of it there.
    """
    port: Port = 8470
    """The port to listen on."""


class WebhookSettings(Schema):
    """What the webhook reports. Its address is a secret, so it is in the variable `GPUPLAN_WEBHOOK_URL`."""

    topics: tuple[Topic, ...] = get_args(Topic)
    """What to send: jobs that gpuplan has stopped, jobs that cannot start, budgets that are spent or
    projected to be, and alerts about gpuplan and its services.
    """

    @model_validator(mode="before")
    @classmethod
    def _an_address_is_not_quoted(cls, given: Any) -> Any:
        """An error quotes a plain value, but not a section."""
        return {"url": given} if isinstance(given, str) else given

    @classmethod
    def _advice(cls, key: str) -> str:
        return f"the only key is topics; the address is a secret, so set {WEBHOOK_VARIABLE} to it"


def webhook_address() -> str | None:
    """The webhook's address, if one is set. No error quotes it."""
    if not (url := os.environ.get(WEBHOOK_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        if url.isprintable() and " " not in url and split_url(url, ("http", "https"), "").hostname:
            return url
    raise InputError(
        f"{WEBHOOK_VARIABLE}: is not a web address. Write it like https://chat.example.org/hook."
    )
