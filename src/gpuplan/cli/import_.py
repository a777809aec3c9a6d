"""`gpuplan import`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli import hints
from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings
    from gpuplan.history.export import Export, Hints


def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Jobs, demand or utilization.")],
    config: Config = DEFAULT_CONFIG,
    strict: Annotated[bool, typer.Option("--strict", help="Store nothing if any row is bad.")] = False,
    columns: hints.Columns = None,
    time_zone: hints.TimeZone = None,
    dates: hints.Dates = None,
    origin: hints.Origin = None,
    duration_unit: hints.DurationUnit = None,
    service: hints.Service = None,
    node: hints.Node = None,
    job: hints.Job = None,
) -> None:
    """Store jobs or demand for the forecasters to learn from, or utilization samples for the report."""
    settings = load_settings(config)
    given = hints.hints_from(columns, time_zone, dates, origin, duration_unit, service, node, job)

    from gpuplan.cli.receipt import receipt
    from gpuplan.cli.terminal import printable
    from gpuplan.history.capacity import capacity_advice
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History
    from gpuplan.storage.importing import store_exports

    exports = [_read(file, settings, given, strict) for file in files]
    services = {
        name for export in exports if export.kind == "demand" for name in export.table["service"].unique()
    }
    with open_database(settings) as engine:
        for file, export, changes in zip(files, exports, store_exports(engine, exports), strict=True):
            warn(map(printable, export.list_bad_rows(file)))
            print(*map(printable, receipt(file, export, changes)), sep="\n  ", flush=True)
        if services:
            stored = History(engine, "real").demand_as_stored()
            advice = capacity_advice(stored[stored["service"].isin(services)], settings.services)
            warn(map("\n".join, advice))


def _read(file: Path, settings: "Settings", given: "Hints", strict: bool) -> "Export":
    from gpuplan.history.reading import read_file

    export = read_file(file, settings, given)
    if strict:
        export.refuse_bad_rows(file, "so nothing was stored")
    if export.is_mostly_bad:
        export.refuse_bad_rows(
            file, f"which is most of them, so nothing was stored. It was read as {export.format}"
        )
    return export
