"""`gpuplan replay`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gpuplan.replay.case import Case


def replay(
    case: Annotated[Path, typer.Argument(help="A folder with case.json, jobs.csv and demand.csv.")],
    out: Annotated[Path, typer.Option(help="The folder for allocations, forecasts and the report.")],
    policy: Annotated[
        list[str] | None, typer.Option(help="fast (the default), full, a rival, or all.")
    ] = None,
    until: Annotated[str | None, typer.Option(help="Stop at this time, such as 2026-03-01T00:00Z.")] = None,
) -> None:
    """Run the forecasters and the planner over a recorded workload, beside FIFO and first fit."""
    from gpuplan.cli.terminal import parse_time
    from gpuplan.replay.case import load_case

    loaded = load_case(case)
    show_replay(loaded.until(parse_time("--until", until)) if until else loaded, out, policy or ())


def show_replay(case: "Case", out: Path, policies: Sequence[str] = ()) -> None:
    from gpuplan.cli.terminal import print_table, progress_bars
    from gpuplan.replay.run import run_replay
    from gpuplan.reporting.comparison import headline

    with progress_bars() as on_progress:
        comparison = run_replay(case, out, policies, on_progress)
    typer.echo("\n".join(comparison.findings))
    print_table(headline(comparison.figures))
    typer.echo(f"Report: {out / 'report.html'}")
