"""Counting a log with one row for each request into the demand table's rates.

A request log has a time, and perhaps a `request_id`, a model and token counts. Its requests become rates in
each whole minute of the clock, so overlapping exports give the same samples. A minute with no request is 0,
but a silence of over six hours is a gap. A later import replaces a minute's rates and does not add to them,
so join the logs of several replicas or gateways into one file.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpuplan.ingest.demand import REQUESTS, TOKENS, ordered
from gpuplan.ingest.export import Correction, Export
from gpuplan.ingest.jobs import to_instants, to_times
from gpuplan.ingest.readers.repeats import pasted_twice
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR, MINUTE

ROUNDINGS = (HOUR, 30 * MINUTE, 15 * MINUTE, 10 * MINUTE, 5 * MINUTE)
GROUPED = r"[1-9][0-9]{0,2}(?:[.,][0-9]{3})+"
LONGEST_SILENCE = 6 * HOUR
MOST_SAMPLES = 20_000_000
MOST_TOKENS = 1e9


def log_export(sheet: Sheet, requests: pd.DataFrame, ids: list[str], tokens: list[str]) -> Export:
    """Count requests and tokens into rates in each whole minute.

    `requests` has their times and services. `ids` and `tokens` are the sheet's columns of those.
    """
    requests = _without_repeated_requests(sheet, requests, ids, tokens)
    requests = requests.assign(time=to_instants(requests["time"]), **{REQUESTS: 1.0})
    if tokens:
        requests[TOKENS] = sum(_tokens(sheet, column) for column in tokens)
        sheet.note(f"Tokens: {' + '.join(sheet.heading(column) for column in tokens)}.")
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


def _without_repeated_requests(
    sheet: Sheet, requests: pd.DataFrame, ids: list[str], tokens: list[str]
) -> pd.DataFrame:
    """A retry has its request's id at another time. With no ids, only a whole stretch is a repeat."""
    cells = sheet.cells.loc[requests.index]
    # The logs of two gateways may match in their times, but not in their tokens too.
    twice = pasted_twice(cells, requests["time"]) & any(cells[column].nunique() > 2 for column in tokens)
    # One trace may hold several requests.
    if own := [column for column in ids if letters_of(column) != "traceid"]:
        twice |= requests.join(cells[[own[0], *tokens]]).duplicated() & ~values.missing(cells[own[0]])
    if twice.any():
        sheet.note(Correction(f"It repeats a request {sheet.in_rows(twice)}. Each counts once."))
    return sheet.leave_out(requests, twice, "repeated requests")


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
