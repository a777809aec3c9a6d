"""`gpuplan export`: the live cluster as a problem file."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings
from gpuplan.model.errors import InputError


def export(
    config: Config = DEFAULT_CONFIG,
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The problem file: JSON if named .json, and otherwise YAML.")
    ] = Path("gpuplan-problem.yaml"),
) -> None:
    """Write the cluster as it stands to a problem file, to edit and then give to `gpuplan plan`."""
    settings = load_settings(config)
    if out.exists() and out.samefile(config):
        raise InputError(f"--out: {out} is the configuration. Name another file.")

    from gpuplan.cli.terminal import print_points
    from gpuplan.config.problem_file import save_problem
    from gpuplan.controller.export import export_cluster
    from gpuplan.model.problem import describe

    problem, notes = export_cluster(settings)
    save_problem(problem, out, notes)
    print(f"Wrote {out}: {describe(problem)}.\n")
    print_points(notes)
    print(f"\nEdit it, and then run:  gpuplan plan {shlex.quote(str(out))}")
