"""The `gpuplan` command."""

import inspect
import io
import re
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from gpuplan.cli.control import pause, release, resume, watchdog
from gpuplan.cli.demo import demo
from gpuplan.cli.directives import announce, approve, drain, hold, priority, undo, unhold
from gpuplan.cli.export import export
from gpuplan.cli.import_ import import_
from gpuplan.cli.operate import replan, retrain, rollback, up
from gpuplan.cli.plan import estimate, plan
from gpuplan.cli.replay import replay
from gpuplan.cli.report import report
from gpuplan.cli.setup import doctor, init
from gpuplan.cli.size import size
from gpuplan.cli.status import compare, explain, status
from gpuplan.cli.token import token
from gpuplan.environment import tune_garbage_collector, use_one_blas_thread
from gpuplan.model.errors import GpuplanError

COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Try it, with no cluster": (demo, estimate, plan),
    "Study your history": (import_, report, replay, size),
    "Steer the plan": (priority, hold, unhold, approve, drain, announce, undo),
    "Connect a cluster and watch it": (init, doctor, up, status, explain, compare, export, token),
    "Stay in control": (pause, resume, release, watchdog),
    "Run by hand what `up` schedules, or undo it": (replan, retrain, rollback),
}


def _help_of(command: Callable[..., None]) -> str:
    """A command's docstring with each paragraph on one line, since Typer would keep the source's line ends.

    An indented line, such as an example, and an entry of a list keep lines of their own.
    """
    return re.sub(r"(?<=\S)\n(?!\s|- )", " ", inspect.getdoc(command) or "")


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    epilog="Begin with `gpuplan demo`. Each command has its own --help.",
)
for _purpose, _commands in COMMANDS.items():
    for _command in _commands:
        app.command(_command.__name__.rstrip("_"), help=_help_of(_command), rich_help_panel=_purpose)(
            _command
        )


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gpuplan {version('gpuplan')}")
        raise typer.Exit


@app.callback()
def _about(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Plan a shared GPU cluster, so that jobs fill inference's valleys without hurting it."""


def main() -> None:
    tune_garbage_collector()
    use_one_blas_thread()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except (GpuplanError, OSError) as error:  # The system's own message names the file and the cause.
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
