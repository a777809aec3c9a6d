"""`gpuplan replay`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli.cases import CaseFolder, From, Until, open_case
from gpuplan.cli.options import DEFAULT_CONFIG, Config

if TYPE_CHECKING:
    from gpuplan.replay.case import Case


def replay(
    out: Annotated[Path, typer.Option(help="The folder for allocations, forecasts and the report.")],
    case: CaseFolder = None,
    config: Config = DEFAULT_CONFIG,
    policy: Annotated[
        list[str] | None, typer.Option(help="fast (the default), full, a rival, or all.")
    ] = None,
    start: From = None,
    until: Until = None,
) -> None:
    """Run the forecasters and the planner over a recorded workload, beside FIFO and first fit."""
    show_replay(open_case(case, config, start, until), out, policy or ())


def show_replay(case: "Case", out: Path, policies: Sequence[str] = ()) -> None:
    from gpuplan.cli.terminal import print_table, progress_bars
    from gpuplan.replay.run import run_replay
    from gpuplan.reporting.comparison import headline

    with progress_bars() as on_progress:
        comparison = run_replay(case, out, policies, on_progress)
    typer.echo("\n".join(comparison.findings))
    print_table(headline(comparison.figures))
    typer.echo(f"Report: {out / 'report.html'}")
