"""Parsing the replies of Prometheus's query API, whether they were saved or have just arrived.

A reply with a warning is refused, because Thanos answers so when a store is down, and what is left would look
like low demand.
"""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

from gpuplan.model.errors import InputError
from gpuplan.model.units import Instant

# These warnings remark on the query, or say that nothing is stored. Any other means that data is missing.
_HARMLESS = re.compile(r"PromQL (info|warning)|\d+ more .*annotations omitted|No StoreAPIs matched")
# Thanos refuses a query with these words when a store is down, and with the status of a wrong query.
_STORE_FAILED = "rpc error"


class IncompleteReplyError(InputError):
    """A store did not answer, so the values may be too low."""


@dataclass(frozen=True, slots=True)
class MetricSeries:
    """A labelled time series. What is not a number is a gap in it, never a zero."""

    labels: Mapping[str, str]
    values: Mapping[Instant, float]


def read_reply(content: bytes | str, source: str, quotable: Callable[[str], str] = str) -> list[MetricSeries]:
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        reply = None
    return series_in(reply, source, quotable)


def series_in(reply: Any, source: str, quotable: Callable[[str], str] = str) -> list[MetricSeries]:
    """The series of an instant or a range query that have any value. A reply must be complete.

    `quotable` makes the server's own words fit for a message.
    """
    try:
        is_refused = reply["status"] == "error"
        warnings = (text for text in reply.get("warnings") or () if not _HARMLESS.match(text))
        complaint = str(reply["error"]) if is_refused else next(warnings, None)
        if complaint is None:
            return [series for series in map(_series, reply["data"]["result"]) if series.values]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{source}: is not a reply of Prometheus's query API with series in it.") from None
    said = quotable(complaint)[:300]
    if is_refused and _STORE_FAILED not in complaint:
        raise InputError(f"{source}: the query was refused ({said}).")
    raise IncompleteReplyError(
        f"{source}: part of the data is missing from the reply ({said}). Query again when every store is up."
    )


def without_copies(series: Iterable[MetricSeries], replica_labels: Collection[str]) -> list[MetricSeries]:
    """One of each series that several servers have. The fullest copy counts, and the others fill its gaps."""
    copies = defaultdict[frozenset[tuple[str, str]], list[MetricSeries]](list)
    kept = []
    for one in series:
        if any(name in one.labels for name in replica_labels):
            shared = frozenset(pair for pair in one.labels.items() if pair[0] not in replica_labels)
            copies[shared].append(one)
        else:
            kept.append(one)
    for labels, same in copies.items():
        points: dict[Instant, float] = {}
        for one in sorted(same, key=lambda one: -len(one.values)):
            points |= _in_gaps(one.values, sorted(points))
        kept.append(MetricSeries(dict(labels), dict(sorted(points.items()))))
    return kept


def _in_gaps(values: Mapping[Instant, float], known: Sequence[Instant]) -> dict[Instant, float]:
    """The values with no known time within half a step, since two servers scrape at different instants."""
    half = median([later - earlier for earlier, later in pairwise(known)] or [0]) / 2
    return {
        at: value
        for at, value in values.items()
        if bisect_left(known, at - half) == bisect_right(known, at + half)
    }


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
