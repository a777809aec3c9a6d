"""The commands that show what gpuplan is doing: `status`, `explain` and `compare`."""

import json
import time
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Api, Config, api_address, load_last_good, warn

AsJson = Annotated[bool, typer.Option("--json", help="Print only JSON, with times in UTC.")]


def status(
    context: typer.Context, config: Config = DEFAULT_CONFIG, api: Api = None, as_json: AsJson = False
) -> None:
    """Show what runs, what waits and why, and whether gpuplan is well.

    It reads what the last cycle stored, and never calls the cluster. The terminal lists the first 20 running
    and the first 20 waiting jobs, with times in your own zone, and --json has them all. A service's forecast
    is its median, and then its 10th to 90th percentile. Warnings go to standard error.

    With --api it needs no configuration. It sends the token in GPUPLAN_API_TOKEN, honours HTTPS_PROXY and
    SSL_CERT_FILE, and follows no redirect.
    """
    from rich.console import Console

    from gpuplan.controller.configuration import FALLBACK
    from gpuplan.controller.status.terminal import draw_status
    from gpuplan.controller.status.views import Status
    from gpuplan.reports.formatting import sentence

    if (address := api_address(context, api)) is not None:
        from gpuplan.web.client import fetch

        found, document = fetch(address, "status", Status)
        warnings = found.warnings
    else:
        configuration, settings = load_last_good(config)

        from gpuplan.controller.status.overview import read_status

        found = read_status(settings, time.time(), configuration.error)
        document = found.model_dump(mode="json") if as_json else None
        # Loading has already warned of the configuration.
        warnings = [warning for warning in found.warnings if not warning.startswith(FALLBACK)]
    if as_json:
        print(json.dumps(document))
    else:
        Console(highlight=False).print(draw_status(found))
        warn(sentence(warning, found.time) for warning in warnings)


def explain(
    context: typer.Context,
    job: Annotated[str, typer.Argument(metavar="JOB", help="Its id, as `gpuplan status` shows it.")],
    config: Config = DEFAULT_CONFIG,
    api: Api = None,
    as_json: AsJson = False,
) -> None:
    """Say when a job starts or ends, why it waits, and what gpuplan has done about it.

    The job may have ended. If no job has that id, it names the nearest ids and exits with status 1.
    """
    from rich.console import Console

    from gpuplan.controller.status.terminal import draw_job
    from gpuplan.controller.status.views import JobDetail

    if (address := api_address(context, api)) is not None:
        from gpuplan.web.client import fetch, job_route

        detail, document = fetch(address, job_route(job), JobDetail)
    else:
        _, settings = load_last_good(config)

        from gpuplan.controller.status.overview import read_job
        from gpuplan.controller.status.source import open_source

        with open_source(settings, time.time()) as source:
            detail = read_job(source, job)
        document = detail.model_dump(mode="json")
    if as_json:
        print(json.dumps(document))
    else:
        Console(highlight=False).print(draw_job(detail))


def compare(
    days: Annotated[int, typer.Option(metavar="N", min=1, max=3650, help="How far to look back.")] = 7,
    config: Config = DEFAULT_CONFIG,
    as_json: AsJson = False,
) -> None:
    """Set what gpuplan would have done in shadow mode beside what really happened.

    A job's real wait lasts until its first start, and its would-be wait until the first cycle that would have
    started it. Each shadow decision is made on the cluster as it really was, so would-be waits are
    optimistic. Jobs and services that gpuplan really acted on are left out.

    A service could have lent the GPUs that it held above its floor. These figures ignore its swap_cap,
    max_lent and warm-up, and count its demand only in steps that have a sample.
    """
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
