"""A client of Prometheus's query API, and the parsing of its replies."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from gpuplan.config.connections import PrometheusSettings
from gpuplan.model.errors import InputError, OutageError
from gpuplan.model.units import Instant

INSTANT_SECONDS = 2.0
RANGE_SECONDS = 15.0
# Prometheus refuses more than 11,000 steps, and a query that loads too many samples.
MOST_STEPS = 2880


@dataclass(frozen=True, slots=True)
class MetricSeries:
    """A labelled time series. What is not a number is a gap in it, never a zero."""

    labels: Mapping[str, str]
    values: Mapping[Instant, float]


class PrometheusClient:
    """Runs queries. `InputError` means that a query is wrong, and `OutageError` that none would do."""

    def __init__(self, settings: PrometheusSettings) -> None:
        self._settings = settings
        self._http = httpx.Client(limits=httpx.Limits(max_keepalive_connections=0))  # Nothing to close.
        self.name = f"Prometheus at {settings.url}"

    def at(self, query: str, time: Instant) -> list[MetricSeries]:
        return self._ask("query", INSTANT_SECONDS, query=query, time=f"{time:.3f}")

    def between(self, query: str, since: Instant, until: Instant, step: float) -> Iterator[MetricSeries]:
        """At the multiples of `step` after `since` and up to `until`. A long series comes in pieces."""
        last = math.floor(until / step)
        for first in range(math.floor(since / step) + 1, last + 1, MOST_STEPS):
            start, end = first * step, min(first + MOST_STEPS - 1, last) * step
            yield from self._ask("query_range", RANGE_SECONDS, query=query, start=start, end=end, step=step)

    def _ask(self, route: str, seconds: float, **form: str | float) -> list[MetricSeries]:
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


def read_reply(content: bytes | str, source: str) -> list[MetricSeries]:
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        reply = None
    return series_in(reply, source)


def series_in(reply: Any, source: str) -> list[MetricSeries]:
    """The series of an instant or a range query that have any value."""
    try:
        if reply["status"] == "error":
            refusal = str(reply["error"])[:300]
        else:
            return [series for series in map(_series, reply["data"]["result"]) if series.values]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{source}: is not a reply of Prometheus's query API with series in it.") from None
    raise InputError(f"{source}: the query was refused ({refusal}).")


def total(series: Iterable[MetricSeries]) -> dict[Instant, float]:
    """Their sum, in order of time, wherever any of them has a value."""
    sums: dict[Instant, float] = {}
    for one in series:
        for time, value in one.values.items():
            sums[time] = sums.get(time, 0.0) + value
    return dict(sorted(sums.items()))


def _series(result: Mapping[str, Any]) -> MetricSeries:
    points = result["values"] if "values" in result else [result["value"]]
    numbers = ((float(time), float(value)) for time, value in points)
    labels = {name: str(value) for name, value in result["metric"].items()}
    return MetricSeries(labels, {time: value for time, value in numbers if math.isfinite(value)})
