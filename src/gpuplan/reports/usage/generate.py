"""The way in to the usage report: read the history, close the month's bill, build it and write it."""

import re
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from gpuplan.config.settings import Settings
from gpuplan.config.values import zone_name
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.model.units import Instant, iso
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.months import month_bounds, month_of
from gpuplan.reports.usage.output import write_report_page, write_tables
from gpuplan.reports.usage.reading import read_history
from gpuplan.reports.usage.report import Report, build_report
from gpuplan.reports.usage.sections.chargeback import BILL_VERSION, bill_of, prices, rules
from gpuplan.reports.usage.usage_table import UsageTable, usage_table
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal

PAGE = "report.html"
FIRST_YEAR, LAST_YEAR = 2000, 2200
# A month with more of its capacity unknown than this is closed only on request.
MOST_UNKNOWN = 0.5


def write_report(
    settings: Settings,
    out: Path,
    start: str | None = None,
    until: str | None = None,
    month: str | None = None,
    zone: str | None = None,
    now: Instant | None = None,
    reissue: bool = False,
) -> Report:
    """Write `out/report.html` and the tables. With no period, it covers the whole history."""
    zone, now = _read_zone(zone) if zone else settings.billing.time_zone, time.time() if now is None else now
    first, last = _read_period(start, until, month, zone)
    with open_database(settings) as engine:
        data = read_history(settings, engine, first, last, zone, now)
        usage = usage_table(data)
        try:
            out.mkdir(parents=True, exist_ok=True)
            report = build_report(_close_month(Journal(engine), data, usage, now, reissue), usage)
            write_tables(report, out)
            write_report_page(report, out / PAGE)
        except OSError as error:
            raise InputError(f"--out: cannot write to {out} ({error.strerror}). Choose another.") from None
    return report


def _read_zone(typed: str) -> str:
    try:
        return zone_name(typed)
    except ValueError as error:
        raise InputError(f"--time-zone: '{typed}' {error}") from None


def _read_period(
    start: str | None, until: str | None, month: str | None, zone: str
) -> tuple[Instant | None, Instant | None]:
    """The start and end that the options give, on the calendar of `zone`. None means not given."""
    if month is None:
        return _time("--from", start, zone), _time("--until", until, zone)
    if start or until:
        raise InputError("--month is a whole period. Leave out --from and --until, or --month.")
    if not re.fullmatch(r"2[01][0-9][0-9]-(0[1-9]|1[0-2])", month):
        raise InputError(f"--month: '{month}' is not a month. Write it like 2026-03.")
    return month_bounds(month, zone)


def _time(option: str, text: str | None, zone: str) -> Instant | None:
    if text is None:
        return None
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise InputError(f"{option}: '{text}' is no time. Write 2026-03-01 or 2026-03-01T09:00Z.") from None
    if not FIRST_YEAR <= time.year < LAST_YEAR:
        raise InputError(f"{option}: '{text}' is out of range. Give a year from {FIRST_YEAR} to {LAST_YEAR}.")
    if time.tzinfo is None:
        time = time.replace(tzinfo=ZoneInfo(zone))
        if time.utcoffset() != time.replace(fold=1).utcoffset():
            raise InputError(
                f"{option}: the clocks in {zone} change at '{text}'. Add an offset, like +01:00."
            )
    return time.timestamp()


def _close_month(
    journal: Journal, data: ReportData, usage: UsageTable, now: Instant, reissue: bool
) -> ReportData:
    """Add the stored bill of the period, if it is a closed month.

    The first report of a whole month that charges anybody closes it, unless most of it is unknown. A reissue
    closes it even so, and keeps what it replaces.
    """
    month, currency = month_of(data.start, data.zone), data.settings.currency
    if month_bounds(month, data.zone) != (data.start, data.end):
        if reissue:
            raise InputError("--reissue: needs a whole month that is over. Name one with --month.")
        return data
    name = f"bill {'synthetic' if data.synthetic else 'real'} {month} {data.zone}"
    bill = bill_of(data.settings, usage)
    closed, charges = journal.get(name), bill["minor_units"].iloc[: len(usage.lines)].any()
    if closed and closed["version"] > BILL_VERSION:
        raise GpuplanError("This month was closed by a newer gpuplan. Upgrade gpuplan.")
    if reissue and not charges:
        raise InputError(f"--reissue: {month} would charge nobody. Import its history and set the prices.")
    content = {"currency": currency, "rules": rules(data), "lines": bill.to_dict("records")}
    used = prices(data).astype(object)
    content["prices"] = used.where(used.notna(), None).to_dict("records")
    if charges and not (closed or reissue) and usage.unknown > MOST_UNKNOWN * usage.capacity:
        return replace(data, is_left_open=True)
    if charges and (not closed or (reissue and closed | content != closed)):
        journal.put(name, {"version": BILL_VERSION, "closed": iso(now)[:10], "replaces": closed} | content)
        closed = journal.get(name)
    if closed and closed["currency"] != currency:
        raise InputError(f"currency: {month} was billed in {closed['currency']}. Set that, or use --reissue.")
    return replace(data, closed_bill=closed)
