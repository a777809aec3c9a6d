"""Prometheus's query API. `InputError` means that a query is wrong, and `OutageError` that none would do."""

import math
import os
from collections.abc import Iterator

import httpx

from gpuplan.config.prometheus import PrometheusSettings
from gpuplan.domain.errors import InputError, OutageError
from gpuplan.domain.units import Instant
from gpuplan.history.prometheus import Series, read_reply

INSTANT_SECONDS = 2.0
RANGE_SECONDS = 15.0
# Prometheus refuses more than 11,000 steps, and a query that loads too many samples.
MOST_STEPS = 2880


class Client:
    def __init__(self, settings: PrometheusSettings) -> None:
        self._settings = settings
        self._http = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0))  # Nothing to close.
        self.name = f"Prometheus at {settings.url}"

    def at(self, query: str, time: Instant) -> list[Series]:
        return self._ask("query", INSTANT_SECONDS, query=query, time=f"{time:.3f}")

    def between(self, query: str, since: Instant, until: Instant, step: float) -> Iterator[Series]:
        """At the multiples of `step` after `since` and up to `until`. A long series comes in pieces."""
        last = math.floor(until / step)
        for first in range(math.floor(since / step) + 1, last + 1, MOST_STEPS):
            start, end = first * step, min(first + MOST_STEPS - 1, last) * step
            yield from self._ask("query_range", RANGE_SECONDS, query=query, start=start, end=end, step=step)

    def _ask(self, route: str, seconds: float, **form: str | float) -> list[Series]:
        url = f"{self._settings.url.rstrip('/')}/api/v1/{route}"
        try:
            reply = self._http.post(url, data=form, headers=self._headers(), timeout=seconds)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise OutageError(f"{self.name} did not answer ({str(error) or type(error).__name__}).") from None
        try:
            return read_reply(reply.content, self.name)
        except InputError:
            if reply.status_code in (400, 422):
                raise
            fault = "wants a valid token" if reply.status_code in (401, 403) else "gave no result"
            raise OutageError(f"{self.name} {fault} (HTTP {reply.status_code}).") from None

    def _headers(self) -> dict[str, str]:
        if not (variable := self._settings.token_env):
            return {}
        token = os.environ.get(variable, "").strip()
        if not (token and token.isascii() and token.isprintable()):
            raise OutageError(f"prometheus.token_env: the environment variable {variable} holds no token.")
        return {"Authorization": f"Bearer {token}"}
