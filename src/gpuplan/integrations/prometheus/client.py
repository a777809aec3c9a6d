"""A client of Prometheus's query API. Its secrets come from the environment, and reach only its URL."""

import math
import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from http import HTTPStatus

import httpx

from gpuplan.config.connections import PrometheusSettings, is_header_value
from gpuplan.integrations.http_client import http_client
from gpuplan.integrations.prometheus.replies import IncompleteReplyError, MetricSeries, read_reply
from gpuplan.model.errors import InputError, OutageError
from gpuplan.model.units import Instant

INSTANT_SECONDS = 2.0
RANGE_SECONDS = 15.0
# Prometheus refuses more than 11,000 steps, and a query that loads too many samples.
MOST_STEPS = 2880


class PrometheusClient:
    """Runs queries. `InputError` means that a query is wrong, and `OutageError` that none would do."""

    def __init__(self, settings: PrometheusSettings) -> None:
        self._settings = settings
        self.name = f"Prometheus at {settings.url}"

    def at(self, query: str, time: Instant) -> list[MetricSeries]:
        return self._ask("query", INSTANT_SECONDS, query=query, time=f"{time:.3f}")

    def between(self, query: str, since: Instant, until: Instant, step: float) -> Iterator[MetricSeries]:
        """At the multiples of `step` after `since` and up to `until`. A long series comes in pieces."""
        last = math.floor(until / step)
        for first in range(math.floor(since / step) + 1, last + 1, MOST_STEPS):
            start, end = first * step, min(first + MOST_STEPS - 1, last) * step
            yield from self._ask("query_range", RANGE_SECONDS, query=query, start=start, end=end, step=step)

    @cached_property
    def _http(self) -> httpx.Client:
        """Made at the first query, so that a bad proxy or certificate is an outage and stops nothing else."""
        try:
            # It keeps no connection, so there is nothing to close. A redirect would take the login elsewhere.
            return http_client(limits=httpx.Limits(max_keepalive_connections=0), follow_redirects=False)
        except InputError as error:
            raise OutageError(f"{self.name} was not asked. {error}") from None

    def _ask(self, route: str, seconds: float, **form: str | float) -> list[MetricSeries]:
        url, secrets = f"{self._settings.url.rstrip('/')}/api/v1/{route}", self._secrets()
        form["partial_response"] = "false"  # Thanos would leave out a store that is down. Others ignore it.
        try:
            reply = self._http.post(url, data=form, headers=self._headers(secrets), timeout=seconds)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise OutageError(f"{self.name} did not answer ({str(error) or type(error).__name__}).") from None
        try:
            return read_reply(reply.content, self.name, self._quotable(secrets))
        except IncompleteReplyError as error:
            raise OutageError(str(error)) from None
        except InputError:
            if reply.status_code in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                raise
            raise OutageError(f"{self.name} {self._fault(reply)} (HTTP {reply.status_code}).") from None

    def _fault(self, reply: httpx.Response) -> str:
        if reply.is_redirect:
            return "redirects to another address, which is not followed"
        if b"no org id" in reply.content:
            return "wants the tenant's name, as X-Scope-OrgID in prometheus.headers"
        if reply.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return "wants a valid token" if self._settings.token_env else "wants a valid login"
        return "gave no result"

    def _secrets(self) -> dict[str, str]:
        """From the environment, by the key that names each one's variable."""
        found = {}
        for key, variable in self._settings.secret_variables.items():
            text, is_password = os.environ.get(variable, ""), key == "password_env"
            found[key] = text.rstrip("\r\n") if is_password else text.strip()
            if not (found[key] if is_password else is_header_value(found[key])):
                # The variable's name is left out, in case the secret itself was typed there.
                what = {"token_env": "token", "password_env": "password"}.get(key, "value for a header")
                raise OutageError(
                    f"prometheus.{key}: the environment variable that it names holds no {what}."
                )
        return found

    def _headers(self, secrets: Mapping[str, str]) -> dict[str, str]:
        own = self._settings
        headers = {name: value.strip() for name, value in own.headers.items()}
        headers |= {name: secrets[f"headers_env.{name}"] for name in own.headers_env}
        if own.token_env:
            headers["Authorization"] = f"Bearer {secrets['token_env']}"
        if own.username:
            login = os.fsencode(f"{own.username}:{secrets['password_env']}")
            headers["Authorization"] = f"Basic {b64encode(login).decode()}"
        return headers

    def _quotable(self, secrets: Mapping[str, str]) -> Callable[[str], str]:
        """A server's words may repeat what it was sent."""
        sent = [*secrets.values(), self._headers(secrets).get("Authorization", "").partition(" ")[2]]
        pattern = "|".join(map(re.escape, sorted(filter(None, sent), key=len, reverse=True)))
        return partial(re.sub, pattern, "***") if pattern else str
