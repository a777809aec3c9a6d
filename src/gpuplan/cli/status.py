"""`gpuplan status`"""

import json
import time
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn

AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON, with times in UTC.")]


def status(config: Config = DEFAULT_CONFIG, as_json: AsJson = False) -> None:
    """Show what runs, what waits and why, and whether gpuplan is well."""
    settings = load_settings(config)

    from rich.console import Console

    from gpuplan.reporting.status_text import draw_status
    from gpuplan.reporting.status_words import sentence
    from gpuplan.runtime.status.overview import read_status

    found = read_status(settings, time.time())
    if as_json:
        print(json.dumps(found.model_dump(mode="json")))
    else:
        Console(highlight=False).print(draw_status(found))
        warn(sentence(warning, found.time) for warning in found.warnings)
