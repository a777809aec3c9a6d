"""`gpuplan import`"""

from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli import hints
from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn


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

    from gpuplan.history.capacity import capacity_advice
    from gpuplan.history.reading import read_file
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History
    from gpuplan.storage.utilization import Utilization

    for file in files:
        export = read_file(file, settings, given)
        if strict or export.is_mostly_bad:
            export.refuse_bad_rows(file)
        with open_database(settings) as engine:
            history = History(engine, "real")
            if export.kind == "utilization":
                new = Utilization(engine, "real").add(export.table)
            elif export.kind == "jobs":
                new = history.add_jobs(export.table, export.stated)
            else:
                new = history.add_demand(export.table)
        print(f"{file}: {export.format}. {len(export.table):,} rows, {new:,} new.", export.left_out)
        print(*export.understood, sep="\n")
        warn(export.list_bad_rows(file))
        if export.kind == "demand":
            with open_database(settings) as engine:
                stored = History(engine, "real").demand_as_stored()
            own = stored[stored["service"].isin(export.table["service"])]
            warn("\n".join(advice) for advice in capacity_advice(own, settings.services))
