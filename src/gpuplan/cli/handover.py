"""`gpuplan pause`, `resume`, `release` and `watchdog`"""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_settings
from gpuplan.domain.errors import GpuplanError, InputError

if TYPE_CHECKING:
    from gpuplan.clusters.protocol import Released


def pause(config: Config = DEFAULT_CONFIG) -> None:
    """Stop changing the cluster, until `gpuplan resume`. Held jobs stay held."""
    from gpuplan.runtime.handover import switch_to

    switch_to(load_settings(config).state_dir, "paused")
    print(
        "Paused, across restarts too. Held jobs stay held, and services stay at their present size.\n"
        "`gpuplan resume` goes on; `gpuplan release` hands everything back."
    )


def resume(config: Config = DEFAULT_CONFIG) -> None:
    """Go on after `gpuplan pause` or `gpuplan release`."""
    from gpuplan.runtime.handover import switch_to

    switch_to(load_settings(config).state_dir, "running")
    print("Resumed.")


def release(config: Config = DEFAULT_CONFIG) -> None:
    """Let every held job go, return services to their peak, and stay out until `gpuplan resume`."""
    settings = load_settings(config)

    from gpuplan.runtime.handover import hand_back, switch_to

    try:
        switch_to(settings.state_dir, "released")
        unrecorded = []
    except (GpuplanError, OSError) as error:
        unrecorded = [
            f"The release was not recorded, so stop `gpuplan up` or it will take over again: {error}"
        ]
    released = hand_back(settings, "operator")
    _report(released)
    for problem in unrecorded:
        print(problem, file=sys.stderr)
    if released.failed or unrecorded:
        raise typer.Exit(1)
    print(
        f"{'That is everything' if released.done else 'Nothing was held'}. `gpuplan resume` takes over again."
    )


def watchdog(config: Config = DEFAULT_CONFIG) -> None:
    """Release the cluster whenever the planner has been silent for five minutes. Run it beside `up`."""
    settings = load_settings(config)
    if not settings.managers:
        raise InputError(f"{config}: names neither slurm nor kubernetes, so there is nothing to watch over.")

    from gpuplan.flows.processes import interrupt_on_termination
    from gpuplan.runtime.watchdog import watch

    interrupt_on_termination()
    print(
        f"Watching. It releases after {settings.schedule.watchdog_minutes:g} min without a heartbeat.",
        flush=True,
    )
    last = None
    with suppress(KeyboardInterrupt):
        for released in watch(config):
            if released != last:
                _report(last := released)


def _report(released: "Released") -> None:
    for line in released.done:
        print(line, flush=True)
    for line in released.failed:
        print(f"Not recovered: {line}", file=sys.stderr, flush=True)
