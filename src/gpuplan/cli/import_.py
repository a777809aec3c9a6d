"""`gpuplan import`"""

from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn
from gpuplan.domain.errors import InputError


def import_(
    file: Annotated[Path, typer.Argument(help="Jobs, the services' demand, or utilization samples.")],
    config: Config = DEFAULT_CONFIG,
    node: Annotated[str | None, typer.Option(help="The node of samples that name none.")] = None,
    job: Annotated[str | None, typer.Option(help="The job id of samples that name none.")] = None,
    zone: Annotated[
        str | None, typer.Option("--time-zone", help="The time zone of nvidia-smi's times, such as UTC.")
    ] = None,
) -> None:
    """Store jobs or demand for the forecasters to learn from, or utilization samples for the report."""
    settings = load_settings(config)

    from gpuplan.history.reading import read_table
    from gpuplan.history.sample_files import labelled
    from gpuplan.storage.database import open_database
    from gpuplan.storage.history import History
    from gpuplan.storage.utilization import Utilization

    kind, table, header = read_table(file, settings.services, zone)
    if kind == "utilization":
        table = labelled(file, table, node, job)
    elif node or job or zone:
        raise InputError(f"{file}: holds {kind}. --node, --job and --time-zone are only for samples.")
    with open_database(settings) as engine:
        history = History(engine, "real")
        if kind == "utilization":
            new = Utilization(engine, "real").add(table)
        else:
            new = history.add_jobs(table, header) if kind == "jobs" else history.add_demand(table)

    what, times = ("jobs", table["submitted"]) if kind == "jobs" else (f"{kind} samples", table["time"])
    period = f", from {times.min():%Y-%m-%d %H:%M} to {times.max():%Y-%m-%d %H:%M} UTC" if len(table) else ""
    print(f"{file}: {len(table):,} {what}{period}. {new:,} new, {len(table) - new:,} already stored.")
    if kind == "demand":
        unknown = sorted(set(table["service"]) - {service.name for service in settings.services})
        warn(
            f"{config} has no service {name!r}. Its samples are kept, unused until it has."
            for name in unknown
        )
