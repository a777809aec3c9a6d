"""A case from paths and strings alone, so that any process can build the same one."""

from dataclasses import replace
from pathlib import Path

from gpuplan.config.settings import Settings
from gpuplan.domain.errors import InputError
from gpuplan.domain.units import Instant
from gpuplan.history.export import Hints
from gpuplan.replay.case import Case, load_case
from gpuplan.replay.own_history import case_of_history, without_starts
from gpuplan.replay.tidying import counted, never_fitting
from gpuplan.replay.times import parse_time
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History


def read_case(
    folder: Path | None,
    config: Path,
    start: str | None = None,
    until: str | None = None,
    hints: Hints | None = None,
) -> Case:
    """The case in `folder` or, with none, the history of the installation that `config` describes."""
    first = None if start is None else parse_time("--from", start)
    last = None if until is None else parse_time("--until", until)
    if folder is None:
        return _stored_case(config, first, last)
    case = load_case(folder, hints)
    case = case if first is None else case.since(first)
    case = case if last is None else case.until(last)
    if misfits := len(never_fitting(case, case.arrivals)):
        note = f"FIFO is blocked for ever: {counted(misfits)} cannot fit, with any service at its peak."
        return replace(case, notes=(note,))
    return case


def _stored_case(config: Path, start: Instant | None, end: Instant | None) -> Case:
    settings = Settings.load(config)
    with open_database(settings) as engine:
        real, synthetic = History(engine, "real", settings.services), History(engine, "synthetic")
        if real.has_jobs():
            return case_of_history(settings, real.jobs(), real.demand(), start, end)
        if real.has_demand() or not synthetic.has_jobs():
            raise InputError(
                f"{config}: no jobs have been imported. Run `gpuplan import jobs.csv`, or name a case folder."
            )
        case = case_of_history(settings, without_starts(synthetic.jobs()), synthetic.demand(), start, end)
    note = "Nothing is imported, so this is the simulated cluster's history. It is synthetic."
    return replace(case, notes=(note, *case.notes))
