"""`gpuplan plan`: the plan for one problem file."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli.options import warn
from gpuplan.model.plan import Mode


def plan(
    problem_file: Annotated[Path, typer.Argument(metavar="PROBLEM", help="A problem, in JSON or YAML.")],
    mode: Annotated[
        Mode,
        typer.Option(help="fast searches; full also solves a MILP and proves a bound; fifo is the baseline."),
    ] = "fast",
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="For full mode.")] = 30.0,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the plan, as JSON.")] = False,
) -> None:
    """Plan one problem file, draw the grid, compare it with FIFO, and say why jobs wait."""
    from gpuplan.config.problem_file import load_problem

    problem = load_problem(problem_file)

    from rich.console import Console

    from gpuplan.model.wording import printable
    from gpuplan.optimizer import planner
    from gpuplan.reports.plan_grid import draw_plan

    with Console(stderr=True).status("Planning. The first run also compiles the planner."):
        planned = planner.solve(problem, mode, time_limit=time_limit)
    if as_json:
        print(json.dumps(planned.to_dict()))
    else:
        console = Console()
        fifo = planned if mode == "fifo" else planner.solve(problem, "fifo")
        console.print(draw_plan(problem, planned, fifo, console.width))
    warn([printable(warning) for warning in planned.warnings])
