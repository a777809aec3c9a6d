"""`gpuplan import`: read the user's files into the history, and say what was stored."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli import options
from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn
from gpuplan.model.errors import InputError
from gpuplan.model.wording import counted, printable

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings
    from gpuplan.ingest.export import Export, ReadOptions
    from gpuplan.storage.history import Changes

FAULTS_OF_A_MISREAD_FILE = 10
NOUNS = {"jobs": "job", "demand": "demand sample", "utilization": "utilization sample"}


def import_(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="FILE...", help="Jobs, demand or utilization.")
    ] = None,
    config: Config = DEFAULT_CONFIG,
    prometheus: Annotated[
        int | None,
        typer.Option(
            metavar="DAYS", min=1, max=3650, help="Read the last days from the configured Prometheus."
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Store nothing if any row is bad.")] = False,
    columns: options.Columns = None,
    time_zone: options.TimeZone = None,
    dates: options.Dates = None,
    origin: options.Origin = None,
    duration_unit: options.DurationUnit = None,
    service: options.Service = None,
    node: options.Node = None,
    job: options.Job = None,
) -> None:
    """Store jobs or demand for the forecasters to learn from, or utilization samples for the report."""
    if not (files or prometheus):
        raise InputError("Name a file to import, or give --prometheus DAYS.")
    settings = _settings(config)
    given = options.read_options(columns, time_zone, dates, origin, duration_unit, service, node, job)

    from gpuplan.ingest.demand import capacity_advice
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History
    from gpuplan.storage.imports import store_exports

    sources = list(files or ())
    exports = [_read(file, settings, given, strict) for file in sources]
    for export in _read_prometheus(settings, prometheus, strict) if prometheus else ():
        sources.append(Path("Prometheus"))
        exports.append(export)
    services = {
        name for export in exports if export.kind == "demand" for name in export.table["service"].unique()
    }
    with open_database(settings) as engine:
        for file, export, changes in zip(sources, exports, store_exports(engine, exports), strict=True):
            warn(map(printable, export.list_bad_rows(file)))
            print(*map(printable, _summary(file, export, changes)), sep="\n  ", flush=True)
        if services:
            stored = History(engine, "real").demand_as_stored()
            advice = capacity_advice(stored[stored["service"].isin(services)], settings.services)
            warn(map("\n".join, advice))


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


def _summary(path: Path, export: "Export", changes: "Changes") -> list[str]:
    """What was read from one file and stored: a heading, then its points."""
    unchanged = len(export.table) - changes.new - changes.updated
    lines = [
        f"{path}: {_contents(export)}",
        f"Read as {export.format}.",
        *export.understood,
        f"Stored: {changes.new:,} new, {changes.updated:,} updated, {unchanged:,} unchanged.",
    ]
    if reasons := [f"{reason} ({count:,})" for reason, count in export.left_out.items() if count]:
        lines.append(f"Left out: {', '.join(reasons)}.")
    if export.bad_rows:
        lines.append(
            f"Not stored: {counted(len(export.bad_rows), 'bad row')}. Mend and import the file again."
        )
    return lines


def _contents(export: "Export") -> str:
    table = export.table
    if table.empty:
        return f"no {NOUNS[export.kind]}s."
    if export.kind == "jobs":
        jobs, times = int((~table.duplicated(["id", "submitted"])).sum()), table["submitted"]
        attempts = f" in {len(table):,} attempts" if jobs < len(table) else ""
        what = f"{counted(jobs, 'job')}{attempts}, submitted"
    else:
        what, times = f"{counted(len(table), NOUNS[export.kind])},", table["time"]
    return f"{what} from {times.min():%Y-%m-%d %H:%M} to {times.max():%Y-%m-%d %H:%M} UTC."
