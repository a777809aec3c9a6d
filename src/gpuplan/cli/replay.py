"""`gpuplan replay`, and the opening of a case, which `gpuplan size` shares."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli import options
from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings
from gpuplan.model.errors import InputError

if TYPE_CHECKING:
    from gpuplan.ingest.export import ReadOptions
    from gpuplan.reports.replay import ReplayComparison
    from gpuplan.simulation.case import Case

REPLAY_OUT = Path("gpuplan-replay")
LONGEST_BLOCK_PRINTED = 100

CaseFolder = Annotated[
    Path | None,
    typer.Argument(
        metavar="CASE",
        help="A folder with case.json, jobs.* and demand.*. With none, your imported history is used.",
        show_default=False,
    ),
]
From = Annotated[
    str | None, typer.Option("--from", metavar="TIME", help="Begin at this time, such as 2026-02-01T00:00Z.")
]
Until = Annotated[
    str | None, typer.Option("--until", metavar="TIME", help="Stop at this time, such as 2026-03-01T00:00Z.")
]


def replay(
    case: CaseFolder = None,
    config: Config = DEFAULT_CONFIG,
    out: Annotated[
        Path, typer.Option(help="The folder for allocations, forecasts and the report.")
    ] = REPLAY_OUT,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="fast (the default), full, priority, a baseline such as backfill or reactive, or all, "
            "which is every policy but full. Repeat it to compare several.",
        ),
    ] = None,
    start: From = None,
    until: Until = None,
    fail: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FAILURE",
            help="Take a node down: NODE,TIME,DURATION, such as node-3,2026-03-02T09:00Z,2h. Repeatable.",
        ),
    ] = None,
    spike: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SPIKE",
            help="Multiply a service's demand: SERVICE,TIME,DURATION,FACTOR, such as "
            "chat,2026-03-02T09:00Z,30m,2. Repeatable.",
        ),
    ] = None,
    columns: options.Columns = None,
    time_zone: options.TimeZone = None,
    dates: options.Dates = None,
    origin: options.Origin = None,
    duration_unit: options.DurationUnit = None,
    service: options.Service = None,
) -> None:
    """Replay your history under gpuplan, beside FIFO and first fit, and say which did better.

    It needs no server, and changes neither the history nor the models. By default it replays the later half
    of the history, four weeks at most, and the forecasters learn from what comes before.
    """
    given = options.read_options(columns, time_zone, dates, origin, duration_unit, service)
    opened = open_case(case, config, start, until, given)

    from gpuplan.simulation.incidents import inject

    show_replay(inject(opened, fail or (), spike or ()), out, policy or ())


def show_replay(
    case: "Case", out: Path, policies: Sequence[str] = (), in_detail: bool = True
) -> "ReplayComparison":
    """Replay a case, write its report into `out`, and print the comparison."""
    from gpuplan.cli.terminal import print_paragraphs, print_points, print_table, progress_bars
    from gpuplan.reports.replay import run_replay
    from gpuplan.reports.replay_findings import details, headline

    with progress_bars() as on_progress:
        comparison = run_replay(case, out, policies, on_progress)
    print_paragraphs([comparison.conclusion.sentence, *comparison.conclusion.caveats])
    print_points(comparison.findings)
    further = [*details(comparison.figures), *comparison.real_waits] if in_detail else []
    for table in [headline(comparison.figures), *further]:
        print_table(table)
    if suggestion := comparison.suggestion:
        print_table(suggestion.evidence)
        print()
        print_paragraphs([suggestion.instruction])
        is_short = suggestion.block.count("\n") < LONGEST_BLOCK_PRINTED
        print(suggestion.block if is_short else f"It is long, so see {out / suggestion.file}.")
    typer.echo(f"\nReport: {out / 'report.html'}")
    return comparison


def open_case(
    folder: Path | None, config: Path, start: str | None, until: str | None, given: "ReadOptions"
) -> "Case":
    from gpuplan.ingest.export import ReadOptions

    if folder is None:
        load_settings(config)  # For its advice when the file is missing, before the slow imports.
        if given != ReadOptions():
            raise InputError(
                "options that say how to read a file need a CASE. Give them to `gpuplan import`."
            )

    from gpuplan.simulation.loading import read_case

    return read_case(folder, config, start, until, given)
