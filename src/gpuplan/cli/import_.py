"""`gpuplan import`: read the user's files into the history, list past imports, or undo one."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli import options
from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn
from gpuplan.model.errors import InputError
from gpuplan.model.wording import counted, printable, utc_minute

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings
    from gpuplan.ingest.export import Export, ReadOptions
    from gpuplan.storage.imports import Import

FAULTS_OF_A_MISREAD_FILE = 10
NOUNS = {"jobs": "job", "demand": "demand sample", "utilization": "utilization sample"}
ROWS = NOUNS | {"jobs": "job attempt"}


def import_(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE...",
            help="The output of sacct or kubectl, a table, a request log or a saved Prometheus reply.",
        ),
    ] = None,
    config: Config = DEFAULT_CONFIG,
    prometheus: Annotated[
        int | None,
        typer.Option(
            metavar="DAYS",
            min=1,
            max=3650,
            help="Read the last days' Kubernetes jobs, demand and utilization from Prometheus.",
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Store nothing if any row is bad.")] = False,
    list_: Annotated[bool, typer.Option("--list", help="Show past imports, with their numbers.")] = False,
    undo: Annotated[
        int | None,
        typer.Option(metavar="NUMBER", help="Take that import out of the history again, within 90 days."),
    ] = None,
    columns: options.Columns = None,
    time_zone: options.TimeZone = None,
    dates: options.Dates = None,
    origin: options.Origin = None,
    duration_unit: options.DurationUnit = None,
    service: options.Service = None,
    node: options.Node = None,
    job: options.Job = None,
) -> None:
    """Store jobs or demand for the forecasters to learn from, or utilization samples for the report.

    Each file is recognised by its content, and takes those options that apply to it. A --column that no
    file uses is refused. Any other option that no file needs gets only a warning, so a script may always
    give --time-zone. The files of one command are stored together or not at all.
    """
    if sum((bool(files or prometheus), list_, undo is not None)) != 1:
        raise InputError("Name a file to import, or give one of --prometheus DAYS, --list and --undo NUMBER.")
    settings = _settings(config)
    if list_:
        return _list(settings)
    if undo is not None:
        return _undo(settings, undo)
    given = options.read_options(columns, time_zone, dates, origin, duration_unit, service, node, job)
    return _import(settings, files or [], prometheus, given, strict)


def _import(
    settings: "Settings", files: list[Path], prometheus: int | None, given: "ReadOptions", strict: bool
) -> None:
    from gpuplan.ingest.capacity_advice import capacity_advice
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History
    from gpuplan.storage.imports import store_exports

    sources, places = list(files), [printable(str(file.absolute())) for file in files]
    # A saved reply takes the units that no table has claimed, so JSON is read last.
    json_last = sorted(files, key=lambda file: ".json" in file.suffixes)
    read = {file: _read(file, settings, given, strict) for file in json_last}
    exports = [read[file] for file in files]
    warn(given.check_effects())
    for export in _read_prometheus(settings, prometheus, strict) if prometheus else ():
        sources.append(Path("Prometheus"))
        places.append("Prometheus")
        exports.append(export)
    services = {
        name for export in exports if export.kind == "demand" for name in export.table["service"].unique()
    }
    with open_database(settings) as engine:
        made = store_exports(engine, list(zip(places, exports, strict=True)), time.time())
        for file, export, each in zip(sources, exports, made, strict=True):
            warn(map(printable, export.list_bad_rows(file)))
            print(*map(printable, _summary(file, export, each)), sep="\n  ", flush=True)
        if services:
            stored = History(engine, "real").demand_as_stored()
            advice = capacity_advice(stored[stored["service"].isin(services)], settings.services)
            warn(map("\n".join, advice))


def _list(settings: "Settings") -> None:
    from gpuplan.storage.database import open_database
    from gpuplan.storage.imports import list_imports

    with open_database(settings) as engine:
        made = list_imports(engine)
    for each in made:
        print(*_entry(each), sep="\n  ")
    if not made:
        print("No import is on record. Those made with release 0.1 were not listed.")


def _entry(made: "Import") -> Iterator[str]:
    yield f"Import {made.id}: {made.source}"
    yield f"Made at {utc_minute(made.time)} UTC by {made.actor}."
    span = "" if made.since is None or made.until is None else f", {_span(made.since, made.until)}"
    yield f"{counted(made.rows, ROWS[made.kind])}{span}: {_changes(made)}."
    if made.undone is not None:
        yield f"Undone at {utc_minute(made.undone)} UTC."
    elif not made.can_be_undone:
        yield "Too old to be undone."


def _undo(settings: "Settings", number: int) -> None:
    from gpuplan.storage.database import open_database
    from gpuplan.storage.imports import undo_import

    with open_database(settings) as engine:
        undone, fewer = undo_import(engine, number, time.time())
    change = f"{counted(abs(fewer), ROWS[undone.kind])} {'more' if fewer < 0 else 'fewer'}"
    print(
        f"Undid import {number}: {undone.source}",
        f"The history has {change}. What other imports gave, and what gpuplan recorded itself, stays.",
        "Closed months keep their bills until `report --reissue`, and models until the next `retrain`.",
        sep="\n  ",
    )


def _settings(config: Path) -> "Settings":
    """An import needs no cluster, so it may come before the configuration is written."""
    from gpuplan.config.settings import Settings

    if config.exists() or config != DEFAULT_CONFIG:
        return load_settings(config)
    settings = Settings.model_construct(nodes=())
    warn([f"There is no {config} yet. History is kept in {settings.state_dir}, the default state_dir."])
    return settings.model_copy(update={"state_dir": settings.state_dir.resolve()})


def _read_prometheus(settings: "Settings", days: int, strict: bool) -> "list[Export]":
    from gpuplan.integrations.prometheus.export import past_exports
    from gpuplan.model.units import DAY

    now = time.time()
    if not (exports := list(past_exports(settings, now - days * DAY, now))):
        raise InputError(
            "Prometheus has no series of kube-state-metrics, the services or DCGM in that period. "
            "`gpuplan doctor` says what to check."
        )
    if all(export.kind != "jobs" for export in exports):
        warn(["Prometheus has no series of kube-state-metrics in that period, so no jobs were rebuilt."])
    for export in exports if strict else ():
        export.refuse_bad_rows(Path("Prometheus"), "so nothing was stored")
    return exports


def _read(file: Path, settings: "Settings", given: "ReadOptions", strict: bool) -> "Export":
    from gpuplan.integrations.exports import read_file

    export = read_file(file, settings, given)
    if strict:
        export.refuse_bad_rows(file, "so nothing was stored")
    if export.is_mostly_bad:
        outcome = (
            f"which is most of them, so nothing was stored. It was read as {export.format}. "
            "If a column means something else, rename it, like --column site_priority=priority"
        )
        export.refuse_bad_rows(file, outcome, most=FAULTS_OF_A_MISREAD_FILE)
    return export


def _summary(path: Path, export: "Export", made: "Import") -> list[str]:
    """What was read from one file and stored: a heading, then its points."""
    lines = [
        f"{path}: {_contents(export, made)}",
        f"Read as {export.format}.",
        *export.understood,
        f"Stored: {_changes(made)}.",
    ]
    if reasons := [f"{reason} ({count:,})" for reason, count in export.left_out.items() if count]:
        lines.append(f"Left out: {', '.join(reasons)}.")
    if export.bad_rows:
        lines.append(
            f"Not stored: {counted(len(export.bad_rows), 'bad row')}. Mend and import the file again."
        )
    return [*lines, f"To take it back:  gpuplan import --undo {made.id}"]


def _changes(made: "Import") -> str:
    return f"{made.new:,} new, {made.updated:,} updated, {made.rows - made.new - made.updated:,} unchanged"


def _contents(export: "Export", made: "Import") -> str:
    if made.since is None or made.until is None:
        return f"no {NOUNS[export.kind]}s."
    what = f"{counted(made.rows, NOUNS[export.kind])},"
    if export.kind == "jobs":
        table = export.table
        requeued = table[table["id"].isin(table["id"][table["attempt"] > 0])]
        jobs = made.rows - int(requeued.duplicated(["id", "submitted"]).sum())
        attempts = f" in {made.rows:,} attempts" if jobs < made.rows else ""
        what = f"{counted(jobs, 'job')}{attempts}, submitted"
    return f"{what} {_span(made.since, made.until)}."


def _span(since: float, until: float) -> str:
    return f"from {utc_minute(since)} to {utc_minute(until)} UTC"
