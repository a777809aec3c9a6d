"""`gpuplan import`"""

from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn


def import_(
    file: Annotated[Path, typer.Argument(help="A table of jobs, or of the services' demand.")],
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Store a table of jobs or of demand, for the forecasters to learn from."""
    settings = load_settings(config)

    from gpuplan.history.reading import read_table
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History

    kind, table, header = read_table(file, settings.services)
    with open_database(settings) as engine:
        history = History(engine, "real")
        new = history.add_jobs(table, header) if kind == "jobs" else history.add_demand(table)

    what, times = ("jobs", table["submitted"]) if kind == "jobs" else ("demand samples", table["time"])
    period = f", from {times.min():%Y-%m-%d %H:%M} to {times.max():%Y-%m-%d %H:%M} UTC" if len(table) else ""
    print(f"{file}: {len(table):,} {what}{period}. {new:,} new, {len(table) - new:,} already stored.")
    if kind == "demand":
        unknown = sorted(set(table["service"]) - {service.name for service in settings.services})
        warn(
            f"{config} has no service {name!r}. Its samples are kept, unused until it has."
            for name in unknown
        )
