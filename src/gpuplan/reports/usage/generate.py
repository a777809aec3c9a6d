"""The way in to the usage report: read the history, close the month's bill, build it and write it."""

import re
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import pandas as pd
from sqlalchemy import Engine

from gpuplan.config.settings import Settings
from gpuplan.ingest.jobs import UNFINISHED, job_table, start_instants, to_instants
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.model.units import DAY, WEEK, Instant, iso
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.output import write_report_page, write_tables
from gpuplan.reports.usage.report import Report, build_report
from gpuplan.reports.usage.sections.chargeback import BILL_VERSION, bill_of, rules
from gpuplan.reports.usage.usage_table import usage_table
from gpuplan.simulation.synthetic.demand import synthetic_holdings
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History, Origin
from gpuplan.storage.journal import Journal
from gpuplan.storage.utilization import Utilization

PAGE = "report.html"
PAST = 4 * WEEK
FIRST_YEAR, LAST_YEAR = 2000, 2200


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
    zone, now = zone or settings.billing.time_zone, time.time() if now is None else now
    first, last = _read_period(start, until, month, zone)
    with open_database(settings) as engine:
        data = _read_history(settings, engine, first, last, zone, now)
        usage = usage_table(data)
        try:
            out.mkdir(parents=True, exist_ok=True)
            closed = _close_month(Journal(engine), data, bill_of(settings, usage), now, reissue)
            report = build_report(replace(data, closed_bill=closed), usage)
            write_tables(report, out)
            write_report_page(report, out / PAGE)
        except OSError as error:
            raise InputError(f"--out: cannot write to {out} ({error.strerror}). Choose another.") from None
    return report


def _read_period(
    start: str | None, until: str | None, month: str | None, zone: str
) -> tuple[Instant | None, Instant | None]:
    """The start and end that the options give, on the calendar of `zone`. None means not given."""
    if zone != "UTC" and zone not in available_timezones():
        raise InputError(f"--time-zone: '{zone}' is no time zone. Name an IANA one, such as Europe/Berlin.")
    if month is None:
        return _time("--from", start, zone), _time("--until", until, zone)
    if start or until:
        raise InputError("--month is a whole period. Leave out --from and --until, or --month.")
    if not re.fullmatch(r"2[01][0-9][0-9]-(0[1-9]|1[0-2])", month):
        raise InputError(f"--month: '{month}' is not a month. Write it like 2026-03.")
    return _month_bounds(month, zone)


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


def _month_bounds(month: str, zone: str) -> tuple[Instant, Instant]:
    first = datetime.fromisoformat(f"{month}-01").replace(tzinfo=ZoneInfo(zone))
    return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()


def _month_of(start: Instant, end: Instant, zone: str) -> str | None:
    """The name of the month, such as 2026-03, if the period is exactly one month."""
    month = f"{datetime.fromtimestamp(start, ZoneInfo(zone)):%Y-%m}"
    return month if _month_bounds(month, zone) == (start, end) else None


def _read_history(
    settings: Settings, engine: Engine, first: Instant | None, last: Instant | None, zone: str, now: Instant
) -> ReportData:
    origin, journal = _origin(settings, engine), Journal(engine)
    history, holdings = History(engine, origin, settings.services), journal.holdings()
    jobs, demand = history.jobs(), history.demand()
    # The journal is of the configured cluster, which is the simulated one beside an imported history.
    if (origin == "real") == bool(settings.managers):
        jobs = _with_running(jobs, journal)
    else:
        holdings = holdings.iloc[:0]
    if origin == "synthetic":
        holdings = _with_synthetic_past(settings, demand, holdings)
    began = start_instants(jobs)
    samples = Utilization(engine, origin).read(None if first is None else first - PAST, last)
    sampled = (to_instants(table["time"]) for table in (demand, samples))
    times = pd.concat([began, began + jobs["run_seconds"], *sampled]).dropna()
    if last is None:
        last = times.max() if len(times) and times.max() > (first or times.min()) else now
    end = float(min(last, now))
    start = first if first is not None else float(times.min() if times.min() < end else end - DAY)
    if start >= end:
        raise InputError(f"The period starts at {iso(start)}, not before {iso(end)}. Give an earlier start.")
    return ReportData(settings, start, end, zone, jobs, demand, holdings, samples, origin == "synthetic")


def _origin(settings: Settings, engine: Engine) -> Origin:
    real, simulated = History(engine, "real", settings.services), History(engine, "synthetic")
    is_real = settings.managers or real.has_jobs() or real.has_demand() or real.has_utilization()
    return "synthetic" if not is_real and (simulated.has_jobs() or simulated.has_demand()) else "real"


def _with_running(jobs: pd.DataFrame, journal: Journal) -> pd.DataFrame:
    """Add the live jobs. They count up to the last observation, unless the history knows more of them."""
    states = journal.state("apply"), journal.state("shadow")
    snapshots = [state.context.snapshot for state in states if state]
    if not snapshots:
        return jobs
    latest = max(snapshots, key=lambda snapshot: snapshot.time)
    running = job_table((a for a in latest.running if not a.terminating), latest.waiting, latest.time)
    is_open = jobs["outcome"].isin(UNFINISHED)
    unfinished = pd.concat([running, jobs[is_open]]).sort_values("run_seconds", ascending=False)
    known = pd.concat([jobs[~is_open], unfinished]).drop_duplicates(["id", "submitted", "attempt"])
    return known.sort_values(["submitted", "id", "attempt"], ignore_index=True)


def _with_synthetic_past(settings: Settings, demand: pd.DataFrame, holdings: pd.DataFrame) -> pd.DataFrame:
    """Add synthetic holdings, up to the first step that gpuplan watched."""
    past = synthetic_holdings(settings, demand)
    if holdings.empty or past.empty:
        return past if holdings.empty else holdings
    return pd.concat([past[past["time"] < holdings["time"].min()], holdings], ignore_index=True)


def _close_month(journal: Journal, data: ReportData, bill: pd.DataFrame, now: Instant, reissue: bool) -> Any:
    """Return the stored bill of the period, if it is a closed month.

    The first report of a whole month that charges anybody closes it. A reissue keeps what it replaces.
    """
    month, currency = _month_of(data.start, data.end, data.zone), data.settings.currency
    if month is None:
        if reissue:
            raise InputError("--reissue: needs a whole month that is over. Name one with --month.")
        return None
    name = f"bill {'synthetic' if data.synthetic else 'real'} {month} {data.zone}"
    closed, charges = journal.get(name), bill["minor_units"].iloc[:-1].any()
    if closed and closed["version"] > BILL_VERSION:
        raise GpuplanError("This month was closed by a newer gpuplan. Upgrade gpuplan.")
    if reissue and not charges:
        raise InputError(f"--reissue: {month} would charge nobody. Import its history and set the prices.")
    content = {"currency": currency, "rules": rules(data), "lines": bill.to_dict("records")}
    if charges and (not closed or (reissue and closed | content != closed)):
        journal.put(name, {"version": BILL_VERSION, "closed": iso(now)[:10], "replaces": closed} | content)
        closed = journal.get(name)
    if closed and closed["currency"] != currency:
        raise InputError(f"currency: {month} was billed in {closed['currency']}. Set that, or use --reissue.")
    return closed
