"""The commands that operate an installation: `up`, the flows by hand, `rollback`, and pausing it."""

import sys
from contextlib import suppress
from enum import Enum
from threading import Event
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings, warn
from gpuplan.model.errors import GpuplanError, InputError

if TYPE_CHECKING:
    from gpuplan.integrations.interface import ReleaseResult


class ForecasterChoice(Enum):
    """The forecasters, as the command line names them."""

    RUN_TIME = "run-time"
    DEMAND = "demand"


def up(config: Config = DEFAULT_CONFIG) -> None:
    """Keep planning and retraining, and serve the dashboard, until Ctrl-C."""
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
    """Plan the next 24 hours now, and commit the current step."""
    settings = load_settings(config)

    from gpuplan.controller.supervision.servers import connect

    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        from gpuplan.flows import replan as flows

        wait_for_server()
        result = flows.replan(str(config.absolute()))
        print(result.summary())
        warn(result.warnings)


def retrain(config: Config = DEFAULT_CONFIG) -> None:
    """Train the forecasters now, and use each one that beats the model in use."""
    settings = load_settings(config)

    from gpuplan.controller.supervision.servers import connect

    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        from gpuplan.flows import retrain as flows

        wait_for_server()
        for result in flows.retrain(str(config.absolute())):
            print(result.summary())
            warn(result.warnings)


def rollback(
    forecaster: Annotated[ForecasterChoice, typer.Argument(help="The forecaster to roll back.")],
    to: Annotated[
        str | None,
        typer.Option(
            metavar="VERSION", help="A version number or 'priors' (no trained model), not the last one."
        ),
    ] = None,
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Put a forecaster's previous model back in use."""
    settings = load_settings(config)

    from gpuplan.installation import open_installation
    from gpuplan.training.champions import roll_back

    with open_installation(settings, read_only=True) as installation:
        print(roll_back(installation, forecaster.value, to))


def pause(config: Config = DEFAULT_CONFIG) -> None:
    """Stop changing the cluster, until `gpuplan resume`. Held jobs stay held."""
    from gpuplan.controller.handover import switch_to

    switch_to(load_settings(config).state_dir, "paused")
    print(
        "Paused, across restarts too. Held jobs stay held, and services stay at their present size.\n"
        "`gpuplan resume` goes on; `gpuplan release` hands everything back."
    )


def resume(config: Config = DEFAULT_CONFIG) -> None:
    """Go on after `gpuplan pause` or `gpuplan release`."""
    from gpuplan.controller.handover import switch_to

    switch_to(load_settings(config).state_dir, "running")
    print("Resumed.")


def release(config: Config = DEFAULT_CONFIG) -> None:
    """Let every held job go, return services to their peak, and stay out until `gpuplan resume`."""
    settings = load_settings(config)

    from gpuplan.controller.handover import hand_back, switch_to

    try:
        switch_to(settings.state_dir, "released")
        unrecorded = None
    except (GpuplanError, OSError) as error:
        unrecorded = f"The release was not recorded, so stop `gpuplan up` or it will take over again: {error}"
    released = hand_back(settings, "operator")
    _report(released)
    if unrecorded:
        print(unrecorded, file=sys.stderr)
    if released.failed or unrecorded:
        raise typer.Exit(1)
    outcome = "That is everything" if released.done else "Nothing was held"
    print(f"{outcome}. `gpuplan resume` takes over again.")


def watchdog(config: Config = DEFAULT_CONFIG) -> None:
    """Release the cluster whenever the planner has been silent for five minutes. Run it beside `up`."""
    settings = load_settings(config)
    if not settings.managers:
        raise InputError(f"{config}: names neither slurm nor kubernetes, so there is nothing to watch over.")

    from gpuplan.controller.handover import watch
    from gpuplan.controller.supervision.processes import interrupt_on_termination

    interrupt_on_termination()
    minutes = settings.schedule.watchdog_minutes
    print(f"Watching. It releases after {minutes:g} min without a heartbeat.", flush=True)
    last = None
    with suppress(KeyboardInterrupt):
        for released in watch(config):
            if released != last:
                _report(last := released)


def _report(released: "ReleaseResult") -> None:
    for line in released.done:
        print(line, flush=True)
    for line in released.failed:
        print(f"Not recovered: {line}", file=sys.stderr, flush=True)
