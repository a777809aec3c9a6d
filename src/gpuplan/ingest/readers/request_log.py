"""A log with one row for each request, as rates in each whole minute of the clock."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpuplan.ingest.demand import REQUESTS, TOKENS, ordered
from gpuplan.ingest.export import Export
from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.ingest.readers.demand_columns import DemandUnit, unit_columns, unit_of
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.ingest.sheets.times import steps
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR, MINUTE

REQUEST_IDS = {"requestid", "reqid", "traceid", "xrequestid"}
OF_A_REQUEST = {
    "status", "status_code", "method", "path", "route", "endpoint", "url", "latency", "latency_ms",
    "latency_s", "duration_ms", "response_time", "ttft", "ttft_ms", "user", "user_id",
}  # fmt: skip
ROUNDINGS = (HOUR, 30 * MINUTE, 15 * MINUTE, 10 * MINUTE, 5 * MINUTE)
GROUPED = r"[1-9][0-9]{0,2}(?:[.,][0-9]{3})+"
LONGEST_SILENCE = 6 * HOUR
MOST_SAMPLES = 20_000_000
MOST_TOKENS = 1e9


def is_request_log(sheet: Sheet, units: dict[str, DemandUnit], times: "pd.Series[Any]") -> bool:
    """Whether each row is one request.

    A log has request ids. Or it counts nothing but tokens, and its rows come at no steady interval.
    """
    columns = set(sheet.cells.columns)
    others = {column for column, unit in units.items() if not _counts_tokens(unit)}
    if REQUEST_IDS.intersection(map(letters_of, columns)):
        return others.isdisjoint(sheet.options.columns)
    apart = steps(times, sheet.text("service"))
    if others:
        # One request has a `gpu` and a speed too, but a series stays regular even if its clock jitters.
        are_own = all(column == "gpu" or units[column].measure == TOKENS for column in others)
        is_regular = apart.empty or apart.between(0.8 * apart.median(), 1.2 * apart.median()).mean() > 0.5
        return (
            are_own
            and not is_regular
            and bool(columns & OF_A_REQUEST)
            and others.isdisjoint(sheet.options.columns)
        )
    if not (units or columns & OF_A_REQUEST or columns <= {"time", "service"}):
        return False
    return not (apart.median() >= MINUTE and (apart == apart.median()).mean() > 0.5)


def log_export(sheet: Sheet, requests: pd.DataFrame) -> Export:
    """Count the requests and their tokens into rates. `requests` has the time and the service of each."""
    counts = (column for column in sheet.cells.columns if (unit := unit_of(column)) and _counts_tokens(unit))
    units = unit_columns(counts, sheet.options.columns)
    requests = requests.assign(time=to_instants(requests["time"]), **{REQUESTS: 1.0})
    if units:
        requests[TOKENS] = sum(_tokens(sheet, column) for column in units)
        sheet.note(f"Tokens: {' + '.join(sheet.heading(column) for column in units)}.")
    requests = sheet.good(requests)
    read = len(requests)
    # Times that were rounded to the hour would put an hour's requests in its first minute.
    width = next((width for width in ROUNDINGS if not (requests["time"] % width).any()), MINUTE)
    period = {MINUTE: "minute", HOUR: "hour"}.get(width, f"{width / MINUTE:.0f}-minute period")
    starts = _whole_periods(sheet, np.sort(requests["time"]), width, requests["service"].nunique())
    if read and not len(starts):
        raise InputError(
            f"{sheet.path}: is a request log that covers no whole {period}. Export a longer one."
        )
    requests["time"] = requests["time"] // width * width
    grid = pd.MultiIndex.from_product([starts, requests["service"].unique()], names=["time", "service"])
    partial = f"requests in a first or last {period}, which the log covers only in part"
    requests = sheet.leave_out(requests, ~requests["time"].isin(starts), partial)
    rates = (requests.groupby(["time", "service"]).sum().reindex(grid, fill_value=0) / width).reset_index()
    sheet.note(f"{read:,} requests, of which {len(requests):,} give the rates of {len(starts):,} {period}s.")
    export = sheet.export("demand", "a request log", ordered(rates.assign(time=to_times(rates["time"]))))
    return replace(export, good_rows=read)


def _counts_tokens(unit: DemandUnit) -> bool:
    return unit.measure == TOKENS and isinstance(unit.per, str)


def _tokens(sheet: Sheet, column: str) -> "pd.Series[float]":
    """A request that failed may have none. Tokens are whole, so `2,089` is no decimal, but `2.000` may be."""
    text = sheet.text(column)
    grouped = text.str.fullmatch(GROUPED)
    has_decimals = (text.str.fullmatch(r"[0-9]+[.,][0-9]+") & ~grouped).any()
    if not has_decimals and not text[grouped].str.endswith("000").all():
        text = text.mask(grouped, text.str.replace("[.,]", "", regex=True))
    if absent := int(values.missing(text).sum()):
        sheet.note(f"Requests with no {sheet.heading(column)}, which counts as 0: {absent:,}.")
    tokens = values.numbers(sheet, column, text).fillna(0)
    sheet.reject(column, ~tokens.between(0, MOST_TOKENS), f"must be from 0 to {MOST_TOKENS:,.0f}")
    return tokens


def _whole_periods(sheet: Sheet, instants: np.ndarray, width: float, services: int) -> np.ndarray:
    """The starts of the periods that the log covers. A long silence parts two recordings.

    Since times are rounded, even a request on a period's start does not show that the log covers it all.
    """
    if not len(instants):
        return instants
    stretches = np.split(instants, np.flatnonzero(np.diff(instants) > LONGEST_SILENCE) + 1)
    if len(stretches) > 1:
        hours = LONGEST_SILENCE / HOUR
        sheet.note(f"Silences of over {hours:.0f} hours, taken as gaps in the log: {len(stretches) - 1:,}.")
    bounds = [(stretch[0] // width + 1, stretch[-1] // width) for stretch in stretches]
    if services * sum(max(last - first, 0) for first, last in bounds) > MOST_SAMPLES:
        raise InputError(
            f"{sheet.path}: its {services:,} services would give over {MOST_SAMPLES:,} samples. "
            "Choose one with --service, or split the log."
        )
    return np.concatenate([np.arange(first, last) * width for first, last in bounds])
