"""The commands that operate an installation: `up`, the flows by hand and `rollback`."""

from contextlib import suppress
from enum import Enum
from threading import Event
from typing import Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn


class ForecasterChoice(Enum):
    """The forecasters, as the command line names them."""

    RUN_TIME = "run-time"
    DEMAND = "demand"


def up(config: Config = DEFAULT_CONFIG) -> None:
    """Keep planning and retraining, and serve the dashboard, until Ctrl-C.

    It refuses to start if the configuration is bad, `web.port` is taken, the API token is weak or is missing
    off loopback, the database is newer or lost or refuses the login, or another `up` has the same state
    folder. If `up` is killed, its processes stop by themselves.

    A process that dies, hangs or cannot start is tried again after 1 second, and then after twice as long
    each time, up to a minute. Any process hangs if it stays suspended for 15 seconds. A server hangs if it
    answers no request for two minutes. The event loop and the flow runner hang if they do not come round
    again for five minutes, or for `schedule.watchdog_minutes` if that is longer.

    Each process logs to `logs/` in the state folder. At a restart or at 10 MB, a log replaces its `.previous`
    file and begins again.

    Each flow runs once at the start, and then on its schedule. A run that comes due while the last is still
    going is cancelled. The flows have a niceness 5 above the event loop's, so that a solve yields the CPU to
    it.
    """
    settings = load_settings(config)

    from gpuplan.controller.supervision.processes import interrupt_on_termination
    from gpuplan.controller.supervision.supervisor import banner, start_all
    from gpuplan.web.access import require_safe

    require_safe(settings)
    interrupt_on_termination()
    with suppress(KeyboardInterrupt):
        print("Starting the event loop, then the servers...", flush=True)
        with start_all(config, settings):
            print(banner(settings), flush=True)
            with suppress(KeyboardInterrupt):
                Event().wait()
            print("Stopping...", flush=True)
    print("Stopped.")


def replan(config: Config = DEFAULT_CONFIG) -> None:
    """Plan the next 24 hours now, and commit the current step.

    Like `retrain`, it uses your own Prefect server or that of a running `up`. Otherwise it starts one for the
    duration, and its run shows in Prefect at the next `up`.
    """
    settings = load_settings(config)

    from gpuplan.controller.supervision.servers import connect

    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        from gpuplan.flows import replan as flows

        wait_for_server()
        result = flows.replan(str(config.absolute()))
        print(result.summary())
        warn(result.warnings)


def retrain(config: Config = DEFAULT_CONFIG) -> None:
    """Train the forecasters now, and use each one that beats the model in use.

    Each candidate is tried on the latest history. The command prints the verdict, and the address of the run
    in MLflow. Then it deletes old records, as every retrain does.
    """
    settings = load_settings(config)

    from gpuplan.controller.supervision.servers import connect

    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        from gpuplan.flows import retrain as flows

        wait_for_server()
        for result in flows.retrain(str(config.absolute())):
            print(result.summary())
            warn(result.warnings)
    if not settings.mlflow.url:
        print("MLflow's pages are served while `gpuplan up` runs.")


def rollback(
    forecaster: Annotated[ForecasterChoice, typer.Argument(help="The forecaster to roll back.")],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="Go to this version number instead, or to 'priors' for no trained model."
        ),
    ] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Put a forecaster's previous model back in use, from the next replan on.

    Repeat it to go one model further back, unless that one has been pruned. A version that does not load is
    refused. The command needs no Prefect server, waits for a retrain that is under way, and is audited.
    """
    settings = load_settings(config)

    from gpuplan.installation import open_installation
    from gpuplan.training.rollback import roll_back

    with open_installation(settings, read_only=True) as installation:
        print(roll_back(installation, forecaster.value, to))
