"""The `gpuplan` command."""

import gc
import io
import sys

import typer

from gpuplan.cli.compare import compare
from gpuplan.cli.demo import demo
from gpuplan.cli.doctor import doctor
from gpuplan.cli.estimate import estimate
from gpuplan.cli.explain import explain
from gpuplan.cli.handover import pause, release, resume, watchdog
from gpuplan.cli.import_ import import_
from gpuplan.cli.init import init
from gpuplan.cli.plan import plan
from gpuplan.cli.replan import replan
from gpuplan.cli.replay import replay
from gpuplan.cli.report import report
from gpuplan.cli.retrain import retrain
from gpuplan.cli.rollback import rollback
from gpuplan.cli.size import size
from gpuplan.cli.status import status
from gpuplan.cli.up import up
from gpuplan.domain.errors import GpuplanError
from gpuplan.flows.tether import GC_THRESHOLD

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)
app.command()(init)
app.command()(doctor)
app.command()(plan)
app.command()(estimate)
app.command("import")(import_)
app.command()(retrain)
app.command()(rollback)
app.command()(replan)
app.command()(up)
app.command()(status)
app.command()(explain)
app.command()(compare)
app.command()(pause)
app.command()(resume)
app.command()(release)
app.command()(watchdog)
app.command()(report)
app.command()(replay)
app.command()(size)


@app.callback()
def _about() -> None:
    """Plan a shared GPU cluster, so that jobs fill inference's valleys without hurting it."""


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal's encoding lacks must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except GpuplanError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
