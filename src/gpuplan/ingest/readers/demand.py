"""Reading a sheet as the demand table: from time series, or from a log with one row for each request.

A demand table has a time, a service and one measure or more. Samples may come at any interval, and each holds
until the service's next. A service is known by its name, its `metrics.model` or its `deployment`. `--service`
picks it out of a file that names it, and otherwise gives it the whole file. Rare zeros in a rate that is
otherwise never near 0 are taken for gaps.

A table may instead have a column for each service, as Grafana exports it, headed like `chat`, `chat_rps` or
`{model_name="chat"}`. `--column 'requests_per_second=*'` names the unit of them all. A column that is the sum
of the others is not read.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.config.services import ServiceSettings
from gpuplan.ingest.demand import REQUESTS, TOKENS, ordered
from gpuplan.ingest.export import Correction, Export
from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.ingest.readers.demand_columns import (
    GAP_REASON,
    SERVICE_HEADINGS,
    SHORT_FORMS,
    UNIT_NAMES,
    DemandUnit,
    amounts,
    are_gaps,
    configured_name,
    how_to_name_units,
    in_our_unit,
    labels_in,
    row_services,
    unit_columns,
    unit_of,
)
from gpuplan.ingest.readers.mapping import OF_LABELS, confirm
from gpuplan.ingest.readers.request_log import log_export
from gpuplan.ingest.readers.series import TOTAL_WORDS, Labels, Points, is_label, on_one_grid, parts_of, summed
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, column_name, letters_of, without_repeats
from gpuplan.ingest.sheets.times import PARTS, TIME_HEADINGS, row_times, steps
from gpuplan.model.errors import InputError
from gpuplan.model.units import MINUTE
from gpuplan.model.wording import listed

DEMAND_HEADINGS = {*TIME_HEADINGS, *SERVICE_HEADINGS, *UNIT_NAMES, *SHORT_FORMS, "rate", "requests", "tokens"}
ONE_SAMPLE = "keep one sample for each service and time, or name its label, like --column part=pod"

# Whole numbers that reach this are not one service's GPUs.
TOO_MANY_FOR_GPUS = 5000
WITH_UNIT = r"^([0-9][0-9.,]*(?:e3)?) ?([A-Za-z][A-Za-z/]*)$"
UNIT_SUFFIX = re.compile(r"(?i)[\s_]*[(\[].*[)\]]$|[\s_-]+(?:rps|qps|gpus|replicas|requests|tokens)$")

REQUEST_IDS = {"requestid", "reqid", "traceid", "xrequestid"}
OF_A_REQUEST = {
    "status", "status_code", "method", "path", "route", "endpoint", "url", "latency", "latency_ms",
    "latency_s", "duration_ms", "response_time", "ttft", "ttft_ms", "user", "user_id",
}  # fmt: skip


def demand_export(sheet: Sheet, services: Sequence[ServiceSettings]) -> Export:
    """Read a time series, a request log, or a table with a column for each service."""
    sheet.adopt({"service": SERVICE_HEADINGS})
    times = row_times(sheet)
    labels = _label_columns(sheet, times)
    columns = sheet.cells.columns.drop(labels)
    # A log's `request` is its URL, and its `gpu` may be a model's name.
    worded = [c for c in columns if c in ("request", "req", "gpu") and not _holds_numbers(sheet, c)]
    units = unit_columns(columns.drop(worded), sheet.options.columns)
    if not sheet.cells.empty and _is_request_log(sheet, units, times, labels):
        return _log_export(sheet, row_services(sheet, services).to_frame("service").assign(time=times))
    others = [c for c in columns if c not in (*TIME_HEADINGS, "service", *units) and _holds_numbers(sheet, c)]
    if not units and len(others) > 1 and "service" not in sheet.cells:
        return _wide_export(sheet, times.to_frame("time"), others, services)
    if not units and len(others) != 1:
        raise InputError(
            f"{sheet.path}: has times, but no column that is clearly demand. {sheet.list_headings()} "
            f"Name one with {how_to_name_units('THEIRS')}."
        )
    units = units or {others[0]: _unit_in(sheet, others[0], others)}
    rows = _services(sheet, units, others, services).to_frame("service").assign(time=times)
    _confirm(sheet, "a demand table", [*units, *labels])
    series = sheet.cells.loc[rows.index, labels].assign(service=rows["service"])
    if labels:  # Each series has its own intervals, and its own running total.
        rows["service"] = series.groupby([*series.columns], dropna=False).ngroup()
    samples = rows.copy()
    for column, unit in units.items():
        samples[unit.measure] = in_our_unit(sheet, column, unit, rows) + samples.get(unit.measure, 0)
    measures = samples.drop(columns=["time", "service"])
    blank = pd.DataFrame({column: values.missing(sheet.text(column)) for column in units}).any(axis="columns")
    for column in units:
        sheet.reject(column, measures.isna().all(axis="columns") & blank, "needs a value")
    samples = without_repeats(sheet, samples, ["time", "service"], ONE_SAMPLE)
    last = samples[measures.columns].isna().all(axis="columns")
    samples = sheet.leave_out(samples, last, "readings that end a running total")
    if not labels or samples.empty:
        return _export(sheet, samples.assign(service=series["service"].loc[samples.index]))
    sheet.note(f"It has several series of a service, which are summed. Their labels: {', '.join(labels)}.")
    holes, parts = _holes(sheet, rows, samples, blank), []
    for _, own in pd.concat([samples, holes]).groupby("service"):
        first = dict(series.loc[own.index[0]])
        service = first.pop("service")
        for measure in measures.columns:
            known = own[own[measure].notna() | own.index.isin(holes.index)]
            parts.append((service, measure, first, known[measure].set_axis(to_instants(known["time"]))))
    return replace(_export(sheet, _summed(sheet, parts)), good_rows=len(samples))


def _holes(sheet: Sheet, rows: pd.DataFrame, samples: pd.DataFrame, blank: "pd.Series[bool]") -> pd.DataFrame:
    """The bad rows that would leave a sum too low. A blank before a pod starts, or after it ends, is none."""
    key, times = ["time", "service"], samples.groupby("service")["time"]
    bad = rows.drop(sheet.good(rows).index).dropna()
    bad = bad[~pd.concat([samples[key], bad]).duplicated()[bad.index]]
    first, last = (ends.reindex(bad["service"]).set_axis(bad.index) for ends in (times.min(), times.max()))
    return bad[first.notna() & (~blank[bad.index] | bad["time"].between(first, last))]


def _label_columns(sheet: Sheet, times: "pd.Series[Any]") -> list[str]:
    """The columns that tell apart several series of one service, such as a `pod`."""
    told = [
        column_name(name) for role in OF_LABELS for name in sheet.options.columns.get(role, "").split(",")
    ]
    labels = [c for c in sheet.cells.columns if c in told or (is_label(c) and c not in sheet.options.columns)]
    found = [column for column in labels if column in told or sheet.text(column).nunique() > 1]
    if not found or REQUEST_IDS.intersection(map(letters_of, sheet.cells.columns)):
        return []
    rows = pd.DataFrame({"service": sheet.text("service"), "time": times}).dropna()
    series = _series_of(sheet, found)[rows.sort_values("time", kind="stable").index]
    # They share their times or take turns. A label that only changes now and then makes no second series.
    is_shared = (rows.duplicated() & ~rows.assign(series=series).duplicated()).any()
    take_turns = (series.groupby(rows["service"]).diff().dropna() != 0).mean() > 0.4
    is_steady = len(apart := steps(times, series)) > len(rows) / 2 and _is_regular(apart)
    return labels if set(told) & set(found) or is_shared or (take_turns and is_steady) else []


def _series_of(sheet: Sheet, labels: list[str]) -> "pd.Series[int]":
    """A number for each row's service and labels."""
    return sheet.cells.groupby([sheet.text(column) for column in ("service", *labels)]).ngroup()


def _is_regular(apart: "pd.Series[float]") -> bool:
    return apart.empty or bool(apart.between(0.8 * apart.median(), 1.2 * apart.median()).mean() > 0.5)


def _summed(sheet: Sheet, series: Iterable[tuple[str, str, Labels, Points]]) -> pd.DataFrame:
    """The sum for each service and measure, without copies and totals. Each series begins with those two."""
    groups, tables = defaultdict[tuple[str, str], list[tuple[Labels, Points]]](list), []
    for service, measure, labels, points in series:
        groups[service, measure].append((labels, points))
    for (service, measure), own in groups.items():
        aligned, notes = on_one_grid([points for _, points in own])
        parts = parts_of(sheet.path, [labels for labels, _ in own], aligned, sheet.options)
        for sentence in (*notes, *parts.notes):
            sheet.note(sentence)
        sums = summed(parts.points.values())
        tables.append(pd.DataFrame({"time": sums.index, "service": service, measure: sums.to_numpy()}))
    samples = pd.concat(tables).groupby(["time", "service"], sort=False).first()
    unknown = samples.isna().all(axis="columns")
    sheet.left_out += Counter({"times at which one of the series has a bad row": int(unknown.sum())})
    samples = samples[~unknown].reset_index()
    return samples.assign(time=to_times(samples["time"]))


def _confirm(sheet: Sheet, what: str, read: Iterable[str]) -> None:
    """`read` are the columns of demand that count."""
    mapped = map(column_name, sheet.options.columns.values())
    usual = [c for c in mapped if c in DEMAND_HEADINGS or c in OF_A_REQUEST or unit_of(c) or is_label(c)]
    times = ["time", *([] if "time" in sheet.options.columns else PARTS)]
    confirm(sheet, what, [*times, "service", *read], usual)


def _services(
    sheet: Sheet, units: dict[str, DemandUnit], others: list[str], services: Sequence[ServiceSettings]
) -> "pd.Series[str]":
    """A lone series may be named after its service."""
    if len(units) == 1 and "service" not in sheet.cells and not sheet.options.service:
        (column,) = units
        name = _service_of(sheet, column, services)
        was_chosen_among_others = column in sheet.options.columns and others and len(services) != 1
        if was_chosen_among_others or any(service.name == name for service in services):
            sheet.note(f"Service: {name}, from its column's heading.")
            return pd.Series(name, index=sheet.cells.index, dtype="str")
    return row_services(sheet, services)


def _wide_export(
    sheet: Sheet, rows: pd.DataFrame, columns: list[str], services: Sequence[ServiceSettings]
) -> Export:
    """Read a table with a column for each service, as Grafana exports it."""
    owners = _service_columns(sheet, columns, services)
    units = {column: _unit_in(sheet, column, columns) for column in owners}
    table = rows.assign(
        **{c: in_our_unit(sheet, c, units[c], rows.assign(service=owners[c])) for c in owners}
    )
    table = without_repeats(sheet, table, ["time"], ONE_SAMPLE)
    _confirm(sheet, "a table with a column for each series", owners)
    points = table.set_index(to_instants(table["time"]))
    parts = ((owners[c], units[c].measure, labels_in(sheet.heading(c)), points[c].dropna()) for c in owners)
    samples = _summed(sheet, parts)
    if empty := int(table[list(owners)].isna().to_numpy().sum()):
        sheet.left_out["cells with no value"] = empty
    sheet.note(f"{len(table):,} rows of {len(owners):,} series.")
    return replace(_export(sheet, samples), good_rows=len(table))


def _export(sheet: Sheet, samples: pd.DataFrame) -> Export:
    if count := int((gaps := are_gaps(samples)).sum()):
        sheet.left_out[GAP_REASON] = count
        sheet.note(f"Of {len(samples):,} samples, {count:,} are 0 amid traffic that is never near 0.")
    return sheet.export("demand", "a demand table", ordered(samples[~gaps]))


def _holds_numbers(sheet: Sheet, column: str) -> bool:
    text = sheet.text(column)
    given = text[~values.missing(text)].head(1000)
    return bool(given.str.fullmatch(r"[+-]?[0-9][0-9.,' eE+-]*(?:K? ?[A-Za-z/]+)?").mean() > 0.5)


def _service_of(sheet: Sheet, column: str, services: Sequence[ServiceSettings]) -> str:
    """From a heading like `chat`, `chat (req/s)` or `{model_name="chat"}`."""
    heading = sheet.heading(column).strip()
    labels, unit = labels_in(heading), unit_of(heading)
    name = next((labels[label] for label in SERVICE_HEADINGS if labels.get(label)), None)
    if name is None and unit and unit.subject:
        name = UNIT_SUFFIX.sub("", heading)
    return configured_name(name or heading, services)


def _service_columns(sheet: Sheet, columns: list[str], services: Sequence[ServiceSettings]) -> dict[str, str]:
    """The service of each column that counts."""
    owners = {column: _service_of(sheet, column, services) for column in columns}
    total, given = _total(sheet, columns), sheet.options.service
    if given:
        own = [column for column in columns if owners[column] == given] or [*filter(None, [total])]
        if not own:
            raise InputError(
                f"{sheet.path}: has several series, and none is named {given}. "
                f"Choose one with {how_to_name_units(sheet.heading(columns[0]))}."
            )
        sheet.options.use("--service")
        headings = listed(repr(sheet.heading(column)) for column in own)
        sheet.note(f"Service: {given}, from {headings}. The other series are not read.")
        owners = dict.fromkeys(own, given)
    elif total:
        sheet.note(Correction(f"{sheet.heading(total)!r} is the sum of the other series, and is not read."))
        del owners[total]
    # Only the labels of one metric can say how its series are related.
    metrics = {c: (owners[c], labels_in(sheet.heading(c)).get("__name__", c)) for c in owners}
    if len(set(owners.values())) < len(set(metrics.values())):
        fix = how_to_name_units(sheet.heading(columns[0]))
        raise InputError(
            f"{sheet.path}: has several series of one service. If they are parts of its demand, sum them. "
            f"If they are copies, as from a pair of Prometheus servers, choose one with {fix}."
        )
    if not given:
        sheet.note(f"Services, by their columns: {', '.join(dict.fromkeys(owners.values()))}.")
    return owners


def _unit_in(sheet: Sheet, column: str, columns: list[str]) -> DemandUnit:
    """From its heading, from `--column UNIT=*`, from its cells, or from the size of all `columns`."""
    told = next((ours for ours, theirs in sheet.options.columns.items() if theirs == "*"), "")
    shown = _strip_unit(sheet, column)
    if told:
        sheet.options.use(f"--column {told}")
    if unit := unit_of(told) or shown or unit_of(sheet.heading(column).partition("{")[0]):
        return unit
    numbers = pd.concat([_peek(sheet, other) for other in columns]).dropna()
    if numbers.max() >= TOO_MANY_FOR_GPUS and not (numbers % 1).any():
        return DemandUnit(REQUESTS, "interval")
    heading = sheet.heading(column)
    every = " UNIT=* names the unit of every series." if len(columns) > 1 else ""
    raise InputError(
        f"{sheet.path}: does not say whether {heading!r} is GPUs, a rate or a count. "
        f"Give {how_to_name_units(heading)}.{every}"
    )


def _strip_unit(sheet: Sheet, column: str) -> DemandUnit | None:
    """Grafana's formatted data has cells like `5.2 req/s` and `1.20K req/s`."""
    text = sheet.text(column).str.replace(r"^([0-9.]+) ?K ", r"\1e3 ", regex=True)
    suffixes = text.str.extract(WITH_UNIT)[1].dropna().unique()
    unit = unit_of(suffixes[0]) if len(suffixes) == 1 else None
    if unit is None or unit.subject:
        return None
    sheet.cells[column] = text.str.replace(WITH_UNIT, r"\1", regex=True)
    return unit


def _total(sheet: Sheet, columns: list[str]) -> str | None:
    """The column that sums all the services. If their shares never vary, its name must say so."""
    if len(columns) < 3:
        return None
    numbers = pd.DataFrame({column: _peek(sheet, column) for column in columns}).dropna()
    halves = numbers.sum(axis="columns") / 2
    totals = [c for c in columns if np.isclose(numbers[c], halves, rtol=1e-3).sum() > 0.95 * len(numbers)]
    if len(totals) != 1 or labels_in(sheet.heading(totals[0])).keys() & set(SERVICE_HEADINGS):
        return None
    is_fixed = numbers.div(halves, axis="index").std().max() < 1e-3
    return totals[0] if not is_fixed or TOTAL_WORDS & set(re.split(r"[\W_]+", totals[0])) else None


def _peek(sheet: Sheet, column: str) -> "pd.Series[float]":
    """A column that may not be read must leave no faults."""
    scratch = Sheet(sheet.path, sheet.cells, dot_may_group_thousands=sheet.dot_may_group_thousands)
    return amounts(scratch, column)


def _is_request_log(
    sheet: Sheet, units: dict[str, DemandUnit], times: "pd.Series[Any]", labels: list[str]
) -> bool:
    """Whether each row is one request.

    A log has request ids. Or it counts nothing but tokens, and its rows come at no steady interval.
    """
    columns = set(sheet.cells.columns)
    others = {column for column, unit in units.items() if not _counts_tokens(unit)}
    if not others.isdisjoint(sheet.options.columns):  # The user has named a column of demand.
        return False
    if REQUEST_IDS.intersection(map(letters_of, columns)):
        return True
    apart = steps(times, _series_of(sheet, [label for label in labels if label not in OF_A_REQUEST]))
    if others:
        # One request has a `gpu` and a speed too, but a series stays regular even if its clock jitters.
        are_own = all(column == "gpu" or units[column].measure == TOKENS for column in others)
        return are_own and not _is_regular(apart) and bool(columns & OF_A_REQUEST)
    if not (units or columns & OF_A_REQUEST or columns <= {"time", "service"}):
        return False
    return not (apart.median() >= MINUTE and (apart == apart.median()).mean() > 0.5)


def _log_export(sheet: Sheet, requests: pd.DataFrame) -> Export:
    counts = (column for column in sheet.cells.columns if (unit := unit_of(column)) and _counts_tokens(unit))
    units = unit_columns(counts, sheet.options.columns)
    ids = [column for column in sheet.cells.columns if letters_of(column) in REQUEST_IDS]
    _confirm(sheet, "a request log", [*units, *ids, *OF_A_REQUEST])
    return log_export(sheet, requests, ids, list(units))


def _counts_tokens(unit: DemandUnit) -> bool:
    return unit.measure == TOKENS and isinstance(unit.per, str)
