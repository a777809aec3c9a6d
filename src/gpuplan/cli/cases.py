"""What the commands that replay a workload share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli.options import load_settings
from gpuplan.domain.errors import InputError

if TYPE_CHECKING:
    from gpuplan.history.export import Hints
    from gpuplan.replay.case import Case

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


def open_case(
    folder: Path | None, config: Path, start: str | None, until: str | None, hints: "Hints"
) -> "Case":
    from gpuplan.history.export import Hints

    if folder is None:
        load_settings(config)  # For its advice when the file is missing, before the slow imports.
        if hints != Hints():
            raise InputError(
                "options that say how to read a file need a CASE. Give them to `gpuplan import`."
            )

    from gpuplan.replay.opening import read_case

    return read_case(folder, config, start, until, hints)
