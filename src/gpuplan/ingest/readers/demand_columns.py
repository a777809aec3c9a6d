"""What a series of demand means: its unit, its values as rates a second, and its service.

The readers of sheets and of Prometheus's replies share this.
"""

import re
from collections.abc import Iterable, Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.demand import RATES, REQUESTS, TOKENS
from gpuplan.ingest.export import MissingOptionError
from gpuplan.ingest.jobs import to_instants
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet
from gpuplan.ingest.sheets.times import steps
from gpuplan.model.errors import InputError
from gpuplan.model.units import DAY, HOUR, MINUTE


class UnitName(StrEnum):
    """The units of demand, under the names that `--column UNIT=THEIRS` takes."""

    gpus = auto()
    """The GPUs that the service wanted. A 0 is no demand, so leave out times that were not recorded."""
    replicas = auto()
    """The same in replicas. Beside a rate, it only serves to suggest a replica's capacity."""
    requests_per_second = auto()
    """A rate. Headings such as `rpm` and `requests_per_5_min` are converted."""
    request_count = auto()
    """The requests from this time to the next. A count that only rises is read as a running total."""
    tokens_per_second = auto()
    """Prompt and generated tokens together. Two such columns are added."""
    token_count = auto()
    """The tokens from this time to the next."""


UNIT_NAMES = tuple(unit.value for unit in UnitName)

SHORT_FORMS = {
    "rps": "requests second", "qps": "requests second", "reqps": "requests second", "rpm": "requests minute",
    "qpm": "requests minute", "tps": "tokens second", "tpm": "tokens minute",
}  # fmt: skip
# In order: `request_tokens` are tokens, and `gpu_replicas` are replicas.
MEASURE_WORDS = {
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

COUNTS = {REQUESTS: "request_count", TOKENS: "token_count"}
LARGEST = 1e15
FEWEST_TO_SEE_A_COUNTER = 10

GAP_REASON = "zeros taken as gaps in the record"
# A service is never idle if zeros are this rare, and its slack times are this share of its median.
MOST_ZEROS = 0.1
SLACK_QUANTILE, LEAST_SLACK = 0.02, 0.1

SERVICE_HEADINGS = ("service", "service_name", "model_name", "model", "model_id", "deployment", "app")


class DemandUnit(NamedTuple):
    """What a column's numbers measure.

    `per` is a rate's period in seconds. It is "unsaid" for a bare `requests`, a rate or a count.
    """

    measure: str
    per: float | Literal["interval", "unsaid"] = 1
    side: Literal["read", "written", "both"] = "both"
    subject: str = ""  # The rest of the heading, as `chat` in `chat_rps`.


def unit_of(heading: str) -> DemandUnit | None:
    """The unit that a heading or a metric's name states, or None if it is not one of demand."""
    spaced = re.sub(r"(?<=[a-z])(tokens|requests)", r" \1", heading.lower())
    if longer := LONGER_PERIOD.search(spaced):
        spaced = spaced.replace(longer[0], {"s": " second ", "m": " minute ", "h": " hour "}[longer[2]])
    words = [part for word in re.findall(r"[^\W_]+", spaced) for part in SHORT_FORMS.get(word, word).split()]
    said = set(words)
    measure = next((measure for measure, names in MEASURE_WORDS.items() if said & names), None)
    if measure is None and not said & {"rate", "count"}:
        return None
    # A latency histogram's `count` does count requests.
    if said & OTHER_QUANTITIES and "count" not in said and not re.search(r"[rqt]p[sm]$", spaced):
        return None
    known = {*PERIODS, *COUNTING, *FILLERS}.union(*MEASURE_WORDS.values())
    if measure == TOKENS:
        known |= READ | WRITTEN
    unit = DemandUnit(measure or REQUESTS, subject="-".join(word for word in words if word not in known))
    if measure in ("gpus", "replicas"):
        return None if said & {*PERIODS, *OF_GPUS} else unit
    if measure == TOKENS:
        unit = unit._replace(side="read" if said & READ else "written" if said & WRITTEN else "both")
    if periods := [PERIODS[word] for word in words if word in PERIODS]:
        return unit._replace(per=max(periods) * (int(longer[1]) if longer else 1))
    return unit._replace(per="interval" if said & COUNTING else "unsaid")


def unit_columns(columns: Iterable[str], chosen: Iterable[str]) -> dict[str, DemandUnit]:
    """One column for each measure, or two for the tokens read and written. Those `chosen` come first."""
    chosen = set(chosen)
    found: dict[tuple[str, str], tuple[str, DemandUnit]] = {}
    for column in sorted(columns, key=lambda column: (column not in chosen, column not in UNIT_NAMES)):
        if (unit := unit_of(column)) and not unit.subject:
            found.setdefault((unit.measure, unit.side), (column, unit))
    has_total = (TOKENS, "both") in found
    return {column: unit for column, unit in found.values() if unit.side == "both" or not has_total}


def how_to_name_units(column: str) -> str:
    return f"--column UNIT={column}, where UNIT is one of {', '.join(UNIT_NAMES)}"


def amounts(sheet: Sheet, column: str) -> "pd.Series[float]":
    numbers = values.numbers(sheet, column)
    sheet.reject(column, numbers < 0, "must be 0 or more")
    sheet.reject(column, numbers > LARGEST, "is too large; correct it")
    return numbers.where(numbers.between(0, LARGEST))


def in_our_unit(sheet: Sheet, column: str, unit: DemandUnit, rows: pd.DataFrame) -> "pd.Series[float]":
    """Read a column as GPUs, replicas or a rate a second. `rows` has each row's time and service."""
    numbers, heading = amounts(sheet, column).reindex(rows.index), sheet.heading(column)
    if unit.measure not in RATES:
        return numbers
    noun = unit.measure.partition("_")[0]
    if not isinstance(unit.per, str):
        period = "a second" if unit.per == 1 else f"per {unit.per:,.0f} s"
        if column != unit.measure:
            sheet.note(f"{heading!r} is read as {noun} {period}.")
        return numbers / unit.per
    if unit.per == "unsaid" and (numbers % 1 > 0).any():
        fix = f"If they are counts, give --column {COUNTS[unit.measure]}={heading}"
        sheet.note(f"{heading!r} has fractions, so it is assumed to be {noun} a second. {fix}.")
        return numbers
    if column not in sheet.options.columns and _only_rises(numbers, rows):
        fix = f"If not, give --column {COUNTS[unit.measure]}={heading}"
        sheet.note(f"{heading!r} only rises, so it is assumed to be a running total of {noun}. {fix}.")
        return _from_running_total(numbers, rows)
    apart = steps(rows["time"], rows["service"])
    intervals = apart[apart > 0].groupby(rows["service"]).quantile(0.5, interpolation="lower")
    fix = f"If it is a rate, give --column {unit.measure}={heading}"
    if intervals.empty and numbers.notna().any():
        raise InputError(
            f"{sheet.path}: {heading!r} looks like a count, but one time gives no interval. {fix}."
        )
    lengths = " or ".join(f"{seconds:,g}" for seconds in sorted(set(intervals)))
    read = "read as" if column in sheet.options.columns else "assumed to be"
    sentence = f"{heading!r} is {read} the {noun} in the {lengths} s from each time."
    sheet.note(sentence if column in COUNTS.values() else f"{sentence} {fix}.")
    return numbers / rows["service"].map(intervals).astype("float64").fillna(intervals.median())


def _only_rises(numbers: "pd.Series[float]", rows: pd.DataFrame) -> bool:
    """Whether it rises but for the odd restart. Counts by interval fall about as often as they rise."""
    changes = numbers[rows["time"].sort_values().index].groupby(rows["service"]).diff()
    rises, falls = (changes > 0).sum(), (changes < 0).sum()
    return bool(rises >= FEWEST_TO_SEE_A_COUNTER and falls <= rises / 20)


def _from_running_total(totals: "pd.Series[float]", rows: pd.DataFrame) -> "pd.Series[float]":
    known = rows.assign(total=totals, time=to_instants(rows["time"])).dropna()
    rates = pd.Series(float("nan"), index=rows.index)
    for _, own in known.groupby("service"):
        rates[own.index] = own["time"].map(counter_rates(own.groupby("time")["total"].first()))
    return rates


def counter_rates(counter: "pd.Series[float]") -> "pd.Series[float]":
    """The rates of a running total.

    `counter` is indexed by instant. A rate holds from its time, and a restart's interval has none.
    """
    counter = counter.sort_index()
    rises, seconds = -counter.diff(-1), -counter.index.to_series().diff(-1)
    return (rises / seconds)[rises >= 0]


def are_gaps(demand: pd.DataFrame) -> "pd.Series[bool]":
    """Which zeros are gaps in the record.

    Traffic that is otherwise never near zero does not stop dead: its recorder did.
    """
    gaps = pd.Series(False, index=demand.index)
    rate = next((rate for rate in RATES if rate in demand), None)
    if rate is None or "gpus" in demand:
        return gaps
    for _, rates in demand[rate].groupby(demand["service"]):
        zero, flowing = rates == 0, rates[rates > 0]
        if zero.mean() <= MOST_ZEROS and flowing.quantile(SLACK_QUANTILE) >= LEAST_SLACK * flowing.median():
            gaps[zero.index[zero]] = True
    return gaps


def labels_in(legend: str) -> dict[str, str]:
    """The labels in a heading like `name{label="value"}`, as Grafana writes it."""
    name, brace, rest = legend.partition("{")
    return {"__name__": name.strip()} | dict(re.findall(r'(\w+)="([^"]*)"', rest)) if brace else {}


def sole_service(path: Path, given: str | None, services: Sequence[ServiceSettings]) -> str:
    """The service of a file that names none."""
    if given:
        return given
    if len(services) == 1:
        return services[0].name
    example = services[0].name if services else "chat"
    raise MissingOptionError(
        f"{path}: does not say whose demand it is. Name the service, like --service {example}.", "service"
    )


def configured_name(name: str, services: Sequence[ServiceSettings]) -> str:
    """The service's name in the settings. It is also known by its model and its deployment."""
    if any(service.name == name for service in services):
        return name
    for service in services:
        deployment = service.deployment or ""
        others = service.name, service.metrics.model or "", deployment, deployment.partition("/")[2]
        if name.casefold() in {other.casefold() for other in others if other}:
            return service.name
    return name


def services_by_name(
    names: Sequence[str], given: str | None, services: Sequence[ServiceSettings]
) -> tuple[dict[str, str], list[str]]:
    """The service for each name that counts, and sentences on it.

    `given` picks its own out of the names. If it is not among them, all are its own.
    Names that differ only in letter case are one service, spelt like the first, unless both are configured.
    """
    first = {name.casefold(): name for name in reversed([given, *names]) if name}
    configured = {service.name for service in services}
    found = {
        name: name if name in configured else configured_name(first[name.casefold()], services)
        for name in names
    }
    if given:
        own = [name for name in names if given in (name, found[name])]
        found = dict.fromkeys(own or names, given)
    renamed = [f"{name!r} is {service}" for name, service in found.items() if name != service]
    return found, [f"Services: {', '.join(renamed[:20])}."] if renamed else []


def row_services(sheet: Sheet, services: Sequence[ServiceSettings]) -> "pd.Series[str]":
    """The service of each row. Rows of services other than `--service` are left out."""
    sheet.options.use("--service")
    if "service" not in sheet.cells:
        name = sole_service(sheet.path, sheet.options.service, services)
        reason = "" if sheet.options.service else ", the only one configured"
        sheet.note(f"Service: {name}{reason}.")
        return pd.Series(name, index=sheet.cells.index, dtype="str")
    names = values.names(sheet, "service")
    found, sentences = services_by_name(list(names.value_counts().index), sheet.options.service, services)
    sheet.understood.extend(sentences)
    owners = names.map(found).astype("str")
    sheet.reject("service", names.isna(), "needs a value")
    others = names.notna() & owners.isna()
    return sheet.leave_out(owners.to_frame("service"), others, "of other services")["service"]
