"""`gpuplan explain`"""

import json
import time
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings
from gpuplan.cli.status import AsJson


def explain(
    job: Annotated[str, typer.Argument(metavar="JOB", help="Its id, as `gpuplan status` shows it.")],
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Say when a job starts or ends, why it waits, and what gpuplan has done about it."""
    settings = load_settings(config)

    from rich.console import Console

    from gpuplan.reporting.status_text import draw_job
    from gpuplan.runtime.status.detail import read_job
    from gpuplan.runtime.status.source import open_source

    with open_source(settings, time.time()) as source:
        detail = read_job(source, job)
    if as_json:
        print(json.dumps(detail.model_dump(mode="json")))
    else:
        Console(highlight=False).print(draw_job(detail))
