"""`gpuplan compare`"""

import json
import time
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings
from gpuplan.cli.status import AsJson


def compare(
    days: Annotated[int, typer.Option(metavar="N", min=1, max=3650, help="How far to look back.")] = 7,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Set what gpuplan would have done in shadow mode beside what really happened."""
    settings = load_settings(config)

    from gpuplan.cli.terminal import print_points, print_table
    from gpuplan.reporting.shadow import period, tables
    from gpuplan.runtime.status.shadow import compare_shadow
    from gpuplan.runtime.status.source import open_source

    with open_source(settings, time.time()) as source:
        compared = compare_shadow(source, days)
    if as_json:
        print(json.dumps(compared.model_dump(mode="json")))
        return
    print(period(compared))
    for table in tables(compared):
        print_table(table)
    print()
    print_points(compared.notes)
