"""Reading the replies of Prometheus's query API. What is not a number is a gap, never a zero."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuplan.domain.errors import InputError
from gpuplan.domain.units import Instant


@dataclass(frozen=True, slots=True)
class Series:
    labels: Mapping[str, str]
    values: Mapping[Instant, float]


def read_reply(content: bytes | str, source: str) -> list[Series]:
    try:
        reply = json.loads(content)
    except (ValueError, RecursionError):
        reply = None
    return series_in(reply, source)


def series_in(reply: Any, source: str) -> list[Series]:
    """The series of an instant or a range query that have any value."""
    try:
        if reply["status"] == "error":
            refusal = str(reply["error"])[:300]
        else:
            return [series for series in map(_series, reply["data"]["result"]) if series.values]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(f"{source}: is not a reply of Prometheus's query API with series in it.") from None
    raise InputError(f"{source}: the query was refused ({refusal}).")


def labels_in(legend: str) -> dict[str, str]:
    """Of a series written like `name{label="value"}`."""
    name, brace, rest = legend.partition("{")
    return {"__name__": name.strip()} | dict(re.findall(r'(\w+)="([^"]*)"', rest)) if brace else {}


def total(series: Iterable[Series]) -> dict[Instant, float]:
    """Their sum, in order of time, wherever any of them has a value."""
    sums: dict[Instant, float] = {}
    for one in series:
        for time, value in one.values.items():
            sums[time] = sums.get(time, 0.0) + value
    return dict(sorted(sums.items()))


def _series(result: Mapping[str, Any]) -> Series:
    points = result["values"] if "values" in result else [result["value"]]
    numbers = ((float(time), float(value)) for time, value in points)
    labels = {name: str(value) for name, value in result["metric"].items()}
    return Series(labels, {time: value for time, value in numbers if math.isfinite(value)})
