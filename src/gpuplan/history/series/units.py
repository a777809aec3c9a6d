"""What a heading or a metric's name says of its numbers."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gpuplan.domain.units import DAY, HOUR, MINUTE
from gpuplan.history.demand import REQUESTS, TOKENS

# The names that `--column` takes.
UNIT_NAMES = ("gpus", "replicas", REQUESTS, "request_count", TOKENS, "token_count")

SHORT_FORMS = {
    "rps": "requests second", "qps": "requests second", "reqps": "requests second", "rpm": "requests minute",
    "qpm": "requests minute", "tps": "tokens second", "tpm": "tokens minute",
}  # fmt: skip
# In order: `request_tokens` are tokens, and `gpu_replicas` are replicas.
MEASURES = {
    TOKENS: {"tokens", "token", "tok"},
    REQUESTS: {"requests", "request", "reqs", "req", "queries", "calls", "invocations"},
    "replicas": {"replicas", "replica", "pods", "instances"},
    "gpus": {"gpus", "gpu"},
}
PERIODS = {
    "rate": 1, "second": 1, "sec": 1, "s": 1, "minute": MINUTE, "min": MINUTE, "hour": HOUR, "h": HOUR,
    "hourly": HOUR, "day": DAY, "daily": DAY,
}  # fmt: skip
COUNTING = {"count", "num", "n", "number", "total"}
READ = {"prompt", "input", "context", "in", "request"}
WRITTEN = {"completion", "output", "generated", "generation", "response", "out"}
FILLERS = {"per", "of", "avg", "mean", "wanted", "needed", "desired", "demand", "ready", "used", "usage"}
# These are of requests or GPUs, but are not how many.
OTHER_QUANTITIES = {"latency", "duration", "ttft", "thousands", "millions"}
OF_GPUS = {"hours", "minutes", "seconds", "util", "utilization", "memory", "power", "temperature"}
# As in `requests_per_5_min` and `Requests / 5m`.
LONGER_PERIOD = re.compile(
    r"(?:per|/)[ _]*([1-9][0-9]{0,3})[ _]*([smh])(?:ec|econd|in|inute|our|r)?s?(?![a-z])"
)


class Unit(NamedTuple):
    """`per` is a rate's period in seconds. It is "unsaid" for a bare `requests`, a rate or a count."""

    measure: str
    per: float | Literal["interval", "unsaid"] = 1
    side: Literal["read", "written", "both"] = "both"
    subject: str = ""  # The rest of the heading, as `chat` in `chat_rps`.


def unit_of(heading: str) -> Unit | None:
    spaced = re.sub(r"(?<=[a-z])(tokens|requests)", r" \1", heading.lower())
    if longer := LONGER_PERIOD.search(spaced):
        spaced = spaced.replace(longer[0], {"s": " second ", "m": " minute ", "h": " hour "}[longer[2]])
    words = [part for word in re.findall(r"[^\W_]+", spaced) for part in SHORT_FORMS.get(word, word).split()]
    said = set(words)
    measure = next((measure for measure, names in MEASURES.items() if said & names), None)
    if measure is None and not said & {"rate", "count"}:
        return None
    # A latency histogram's `count` does count requests.
    if said & OTHER_QUANTITIES and "count" not in said and not re.search(r"[rqt]p[sm]$", spaced):
        return None
    known = {*PERIODS, *COUNTING, *FILLERS}.union(*MEASURES.values())
    if measure == TOKENS:
        known |= READ | WRITTEN
    unit = Unit(measure or REQUESTS, subject="-".join(word for word in words if word not in known))
    if measure in ("gpus", "replicas"):
        return None if said & {*PERIODS, *OF_GPUS} else unit
    if measure == TOKENS:
        unit = unit._replace(side="read" if said & READ else "written" if said & WRITTEN else "both")
    if periods := [PERIODS[word] for word in words if word in PERIODS]:
        return unit._replace(per=max(periods) * (int(longer[1]) if longer else 1))
    return unit._replace(per="interval" if said & COUNTING else "unsaid")


def unit_columns(columns: Iterable[str], chosen: Iterable[str]) -> dict[str, Unit]:
    """One column for each measure, or two for the tokens read and written. Those `chosen` come first."""
    chosen = set(chosen)
    found: dict[tuple[str, str], tuple[str, Unit]] = {}
    for column in sorted(columns, key=lambda column: (column not in chosen, column not in UNIT_NAMES)):
        if (unit := unit_of(column)) and not unit.subject:
            found.setdefault((unit.measure, unit.side), (column, unit))
    return {
        column: unit
        for column, unit in found.values()
        if unit.side == "both" or (TOKENS, "both") not in found
    }


def how_to_name_units(column: str) -> str:
    return f"--column UNIT={column}, where UNIT is one of {', '.join(UNIT_NAMES)}"
