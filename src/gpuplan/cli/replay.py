"""`gpuplan replay`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli import hints
from gpuplan.cli.cases import CaseFolder, From, Until, open_case
from gpuplan.cli.options import DEFAULT_CONFIG, Config

if TYPE_CHECKING:
    from gpuplan.replay.case import Case

DEFAULT_OUT = Path("gpuplan-replay")


def replay(
    case: CaseFolder = None,
    config: Config = DEFAULT_CONFIG,
    out: Annotated[
        Path, typer.Option(help="The folder for allocations, forecasts and the report.")
    ] = DEFAULT_OUT,
    policy: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="fast (the default), full, a rival, or all.")
    ] = None,
    start: From = None,
    until: Until = None,
    fail: Annotated[
        list[str] | None,
        typer.Option(metavar="FAILURE", help="NODE,TIME,DURATION, such as node-3,2026-03-02T09:00Z,2h."),
    ] = None,
    spike: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SPIKE", help="SERVICE,TIME,DURATION,FACTOR, such as chat,2026-03-02T09:00Z,30m,2."
        ),
    ] = None,
    columns: hints.Columns = None,
    time_zone: hints.TimeZone = None,
    dates: hints.Dates = None,
    origin: hints.Origin = None,
    duration_unit: hints.DurationUnit = None,
    service: hints.Service = None,
) -> None:
    """Run the forecasters and the planner over a recorded workload, beside FIFO and first fit."""
    given = hints.hints_from(columns, time_zone, dates, origin, duration_unit, service)
    opened = open_case(case, config, start, until, given)

    from gpuplan.replay.incidents import inject

    show_replay(inject(opened, fail or (), spike or ()), out, policy or ())


def show_replay(case: "Case", out: Path, policies: Sequence[str] = (), in_detail: bool = True) -> None:
    from gpuplan.cli.terminal import print_points, print_table, progress_bars
    from gpuplan.replay.run import run_replay
    from gpuplan.reporting.comparison import details, headline

    with progress_bars() as on_progress:
        comparison = run_replay(case, out, policies, on_progress)
    print_points(comparison.findings)
    for table in [headline(comparison.figures), *(details(comparison.figures) if in_detail else ())]:
        print_table(table)
    typer.echo(f"\nReport: {out / 'report.html'}")
