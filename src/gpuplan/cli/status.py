"""The commands that show what gpuplan is doing: `status`, `explain` and `compare`."""

import json
import time
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_last_good, warn

AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON, with times in UTC.")]


def status(config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show what runs, what waits and why, and whether gpuplan is well."""
    configuration, settings = load_last_good(config)

    from rich.console import Console

    from gpuplan.controller.configuration import FALLBACK
    from gpuplan.controller.status.overview import read_status
    from gpuplan.controller.status.terminal import draw_status
    from gpuplan.reports.formatting import sentence

    found = read_status(settings, time.time(), configuration.error)
    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
    else:
        Console(highlight=False).print(draw_status(found))
        # Loading has already warned of the configuration.
        warn(sentence(warning, found.time) for warning in found.warnings if not warning.startswith(FALLBACK))


def explain(
    job: Annotated[str, typer.Argument(metavar="JOB", help="Its id, as `gpuplan status` shows it.")],
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Say when a job starts or ends, why it waits, and what gpuplan has done about it."""
    _, settings = load_last_good(config)

    from rich.console import Console

    from gpuplan.controller.status.overview import read_job
    from gpuplan.controller.status.source import open_source
    from gpuplan.controller.status.terminal import draw_job

    with open_source(settings, time.time()) as source:
        detail = read_job(source, job)
    if as_json:
        print(json.dumps(detail.model_dump(mode="json")))
    else:
        Console(highlight=False).print(draw_job(detail))


def compare(
    days: Annotated[int, typer.Option(metavar="N", min=1, max=3650, help="How far to look back.")] = 7,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Set what gpuplan would have done in shadow mode beside what really happened."""
    _, settings = load_last_good(config)

    from gpuplan.cli.terminal import print_points, print_table
    from gpuplan.controller.status.shadow import compare_shadow
    from gpuplan.controller.status.source import open_source
    from gpuplan.controller.status.terminal import shadow_period, shadow_tables

    with open_source(settings, time.time()) as source:
        compared = compare_shadow(source, days)
    if as_json:
        print(json.dumps(compared.model_dump(mode="json")))
        return
    print(shadow_period(compared))
    for table in shadow_tables(compared):
        print_table(table)
    print()
    print_points(compared.notes)
