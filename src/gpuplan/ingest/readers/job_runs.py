"""When each job of a table ran, from any sufficient set of its submission, wait, start, run time and end.

Where these contradict each other, the import says so, and times go before durations. A run time that is
longer than from start to end is replaced, unless `--column run_seconds=THEIRS` names it. One that is shorter,
as after a suspension, is kept. A `walltime` that is mostly longer is the time limit, as in PBS.
"""

from dataclasses import replace
from typing import Any, TypeAlias

import pandas as pd

from gpuplan.ingest.export import Correction, MissingOptionError
from gpuplan.ingest.jobs import LONGEST_SECONDS, UNFINISHED, to_instants, to_times
from gpuplan.ingest.readers.job_columns import OUTCOMES, mapped_name
from gpuplan.ingest.sheets import values
from gpuplan.ingest.sheets.sheet import Sheet, letters_of
from gpuplan.ingest.sheets.times import parse_times
from gpuplan.model.units import DAY, HOUR, MINUTE

Seconds: TypeAlias = "pd.Series[float]"

# Durations are rounded, and a job's prolog and epilog may or may not count.
SLACK_SECONDS, SLACK_SHARE = MINUTE, 0.02
ROUNDINGS = (DAY, HOUR, 5 * MINUTE)


def read_runs(sheet: Sheet) -> dict[str, "pd.Series[Any]"]:
    """The columns that tell when a job ran, each filled in from the others."""
    submitted = parse_times(sheet, "submitted")
    started = parse_times(sheet, "started", not_before=submitted)
    ended = parse_times(sheet, "ended", not_before=started.fillna(submitted))
    outcome = values.keywords(sheet, "outcome").str.replace(r"_by_.*|\+$", "", regex=True).replace(OUTCOMES)
    submit, start, end = map(to_instants, (submitted, started, ended))
    wait = _waits(sheet, submit, start, end)
    if "submitted" in sheet.cells:
        start = _start_after_wait(sheet, submit, wait, start, end, outcome)
    else:
        submit = start - wait
    sheet.reject("ended", end < start, "must not be before started")
    seconds = _run_times(sheet, submit, start, end)
    if "started" not in sheet.cells and "ended" in sheet.cells:
        start = start.fillna(_start_before_end(sheet, submit, seconds, end.mask(outcome.isin(UNFINISHED))))
    if "submitted" not in sheet.cells:
        submit = start - wait.fillna(0)
        if "wait" not in sheet.cells:
            sheet.note("It has no times of submission, so each job counts as submitted when it started.")
    if "ended" in sheet.cells and {"started", "wait"} & set(sheet.cells):
        unended = outcome.isna() & end.isna()
        outcome = outcome.mask(unended & start.notna(), "running")
        outcome = outcome.mask(unended & start.isna() & ~(seconds > 0), "waiting")
    if (ageless := (outcome == "running") & seconds.isna()).any():
        latest = pd.concat([submit, start, end[~outcome.isin(UNFINISHED)]]).max()
        seconds = seconds.mask(ageless, (latest - start.fillna(submit)).round(6))
        sheet.note("A job that is still running has run until the file's last time.")
    return {
        "submitted": submitted.fillna(to_times(submit)),
        "started": started.where(start == to_instants(started), to_times(start)),
        "run_seconds": seconds,
        "outcome": outcome,
    }


def agree(one: Seconds, other: Seconds) -> "pd.Series[bool]":
    return (one - other).abs() <= SLACK_SECONDS + SLACK_SHARE * other.abs()


def differ(one: Seconds, other: Seconds) -> "pd.Series[bool]":
    """A value that is unknown neither agrees nor differs."""
    return (one - other).notna() & ~agree(one, other)


def _waits(sheet: Sheet, submit: Seconds, start: Seconds, end: Seconds) -> Seconds:
    """The column of waits. Its unit is in its heading, or is shown by the times, or is the run time's.

    A table needs no waits, so they cost it no row and no option unless `--column` names them.
    """
    unknown = pd.Series(float("nan"), index=sheet.cells.index)
    if "wait" not in sheet.cells:
        return unknown
    # -1 is unknown in the Standard Workload Format.
    sheet.cells["wait"] = sheet.text("wait").str.replace(r"^-1(?:\.0+)?$", "", regex=True)
    shown, told = start - submit, mapped_name(sheet, "wait")
    if "started" not in sheet.cells and "ended" in sheet.cells:
        wait, run = _peek(sheet, "wait"), _peek(sheet, "run_seconds")
        shown = (end - submit) * wait / (wait + run)
    of_runs = values.unit_in(sheet.heading("run_seconds")) if "run_seconds" in sheet.cells else None
    own = replace(sheet, faults=sheet.faults if told else {})
    unit: Any = values.unit_in(told or "") or (None if sheet.options.duration_unit else of_runs)
    if unit:
        own.options = replace(sheet.options, duration_unit=unit, effects={})
    try:
        wait = values.durations(own, "wait", shown)
    except MissingOptionError:
        if told:
            raise
        sheet.note(f"{sheet.heading('wait')!r} has no unit, so it is not read. Give --duration-unit.")
        return unknown
    is_valid = wait.between(0, LONGEST_SECONDS)
    own.reject("wait", wait.notna() & ~is_valid, "must be from 0 to ten years")
    if own.faults and not told:
        sheet.note(f"Waits that are negative or unreadable, and count as unknown: {len(own.faults):,}.")
    return wait.where(is_valid)


def _start_after_wait(
    sheet: Sheet, submit: Seconds, wait: Seconds, start: Seconds, end: Seconds, outcome: "pd.Series[str]"
) -> Seconds:
    """Each job's stated start, or else the end of its wait."""
    if "wait" not in sheet.cells:
        return start
    if (wrong := differ(wait, start - submit)).any():
        what = f"{sheet.heading('wait')!r} disagrees with the time from submission to start"
        fix = f"To go by the waits, give --column 'site_start={sheet.heading('started')}'"
        sheet.note(Correction(f"{what} {sheet.in_rows(wrong)}. The times are used. {fix}."))
    # The wait of a job that never started lasts until now, or until it was cancelled.
    run = _peek(sheet, "run_seconds").fillna(end - submit - wait)
    has_run = (run > 0) | ~((outcome == "cancelled") | (outcome.isna() & run.isna()))
    if "started" in sheet.cells:
        has_run = (run > 0) & ~agree(wait, end - submit) & (outcome != "cancelled")
    return start.fillna((submit + wait).where(has_run & (outcome != "waiting")))


def _start_before_end(sheet: Sheet, submit: Seconds, seconds: Seconds, end: Seconds) -> Seconds:
    start = (end - seconds).where(seconds > 0)
    if "wait" not in sheet.cells and start.notna().any():
        sheet.note(f"It has no starts, so each is {sheet.heading('ended')!r} less the run time.")
    if (early := (start < submit) & differ(seconds, end - submit)).any():
        what = f"{sheet.heading('run_seconds')!r} is longer than from submission to end"
        sheet.note(Correction(f"{what} {sheet.in_rows(early)}. It is kept, and those jobs have no start."))
    return start.clip(lower=submit).mask(early)


def _run_times(sheet: Sheet, submit: Seconds, start: Seconds, end: Seconds) -> Seconds:
    """The stated run time, unless it is longer than from start to end. To PBS and LSF, that is a limit."""
    spans, whole = (end - start).round(6), end - submit
    spans = spans.mask(spans < 0)
    if "run_seconds" not in sheet.cells:
        return spans
    heading = sheet.heading("run_seconds")
    includes_wait = _includes_the_wait(sheet, spans, whole)
    seconds = values.durations(sheet, "run_seconds", whole if includes_wait or spans.isna().all() else spans)
    if includes_wait:
        what = f"{heading!r} disagrees with the starts and ends: it includes the wait"
        sheet.note(Correction(f"{what}. The run time is from start to end."))
        return spans.fillna((seconds - (start - submit)).clip(lower=0))
    # Times that are rounded, as bare dates are, say less than a duration does.
    rounding = next((step for step in ROUNDINGS if (spans.dropna() % step == 0).mean() > 0.9), 0)
    is_from_submission = (seconds > spans) & ((seconds - whole).abs() <= 1)
    wrong = (
        differ(seconds, spans) & (seconds >= 0) & (((seconds - spans).abs() >= rounding) | is_from_submission)
    )
    longer, shorter = wrong & (seconds > spans), wrong & (seconds < spans)
    if shorter.any():
        what = f"{heading!r} disagrees with the starts and ends {sheet.in_rows(shorter)}"
        sheet.note(Correction(f"{what}: it is shorter, as when a job was suspended. It is used as it is."))
    what = f"{heading!r} is longer than from start to end"
    if mapped_name(sheet, "run_seconds") and (longer & ~agree(seconds, whole)).any():
        advice = "It is used, as --column says. Check that it is the run time"
        sheet.note(Correction(f"{what} {sheet.in_rows(longer)}. {advice}."))
        return seconds.fillna(spans)
    if letters_of(heading).startswith("wall") and 2 * longer.sum() > (seconds - spans).count():
        sheet.note(f"{heading!r} is mostly longer than from start to end, so it is a limit and no run time.")
        if "limit_seconds" not in sheet.cells:
            sheet.rename("run_seconds", "limit_seconds")
        return spans
    if longer.any():
        advice = f"The times are used there. If it is right, give --column 'run_seconds={heading}'"
        sheet.note(Correction(f"{what} {sheet.in_rows(longer)}. {advice}."))
    return seconds.mask(longer).fillna(spans)


def _includes_the_wait(sheet: Sheet, spans: Seconds, whole: Seconds) -> bool:
    """Whether the run time is from submission to end, in nearly all the rows in which that makes a change."""
    if not (waited := (whole - spans > 1)).any():
        return False
    seconds = _peek(sheet, "run_seconds", whole)[waited].dropna()
    whole, spans = whole[seconds.index], spans[seconds.index]
    fits = agree(seconds, whole) & (2 * (seconds - whole).abs() < (seconds - spans).abs())
    return bool(fits.mean() > 0.8)


def _peek(sheet: Sheet, column: str, spans: "Seconds | None" = None) -> Seconds:
    """A column's durations, read with no faults or notes. Bare ones of an unknown unit count as seconds."""
    options = replace(sheet.options, duration_unit=sheet.options.duration_unit or "seconds", effects={})
    return values.durations(replace(sheet, options=options, faults={}, understood=[]), column, spans)
