"""The commands that keep an operator in control: `pause`, `resume`, `release` and `watchdog`.

They work from the last good configuration while the file cannot be used.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_last_good, warn
from gpuplan.model.errors import GpuplanError, InputError

if TYPE_CHECKING:
    from gpuplan.integrations.interface import ReleaseResult
    from gpuplan.storage.state_folder import Position

MAY_GO_ON = "gpuplan may still be changing the cluster. Stop `gpuplan up`, or run this again on its machine."
NOT_RESUMED = "gpuplan may not have resumed. Run this again on the machine of `gpuplan up`."


def pause(config: Config = DEFAULT_CONFIG) -> None:
    """Stop changing the cluster, until `gpuplan resume`. Held jobs stay held.

    Services stay at their present size, even below the coming peak, and the watchdog releases nothing.
    Actions that are under way are finished. It exits with 1 if the planner may not obey. That happens on a
    machine that shares no PostgreSQL with the planner, and before the first `gpuplan up`.

    Like `resume` and `release`, it works on a full disk, though its entry in the audit log is then lost. If
    the disk takes not even an empty file, it exits with 1, and you should stop `gpuplan up`.
    """
    _switch(config, "paused")
    print(
        "Paused, across restarts too. Held jobs stay held, and services stay at their present size.\n"
        "`gpuplan resume` goes on; `gpuplan release` hands everything back."
    )


def resume(config: Config = DEFAULT_CONFIG) -> None:
    """Go on after `gpuplan pause` or `gpuplan release`."""
    _switch(config, "running")
    print("Resumed.")


def release(config: Config = DEFAULT_CONFIG) -> None:
    """Let every held job go, return services to their peak, and stay out until `gpuplan resume`.

    It also restores the priorities that gpuplan raised, and covers whatever has been applied since the last
    release. It begins no stop, so replicas may have to wait for GPUs that are lent. It lists what it did, and
    exits with 1 if something could not be handed back, or if the planner may not obey.

    On Kubernetes, replicas that outrank jobs, as those of the class `gpuplan-serving` do, do not wait. The
    scheduler preempts the jobs on their GPUs, even those that save no checkpoints. To avoid that, let those
    jobs end first, or use `gpuplan pause`.

    Jobs that an operator holds, or that wait for approval, are let go too. The watchdog's release has the
    same effects.
    """
    released = _switch(config, "released")
    if released.failed:
        raise typer.Exit(1)
    outcome = "That is everything" if released.done else "Nothing was held"
    if released.left:
        outcome = "Nothing else is held"
    print(f"{outcome}. `gpuplan resume` takes over again.")


def watchdog(config: Config = DEFAULT_CONFIG) -> None:
    """Release the cluster while the planner is silent. Run it beside `gpuplan up`.

    It acts after `schedule.watchdog_minutes` without a heartbeat, unless gpuplan is paused, and stops when
    the planner is back. It needs the planner's state folder, or else its PostgreSQL. If it is on another
    machine and cannot reach the database, it takes the planner to be silent.
    """
    configuration, settings = load_last_good(config)
    if not settings.managers:
        raise InputError(f"{config}: names neither slurm nor kubernetes, so there is nothing to watch over.")

    from gpuplan.controller.supervision.processes import interrupt_on_termination
    from gpuplan.controller.watchdog import watch

    interrupt_on_termination()
    minutes = settings.schedule.watchdog_minutes
    print(f"Watching. It releases after {minutes:g} min without a heartbeat.", flush=True)
    last, warned = None, configuration.warning
    with suppress(KeyboardInterrupt):
        for released in watch(configuration):
            with suppress(OSError):  # Its log may be on the disk that is full.
                if configuration.warning != warned:
                    warn(filter(None, [warned := configuration.warning]))
                if released and released != last:
                    _report(last := released)


def _switch(config: Path, position: "Position") -> "ReleaseResult":
    """Set the switch and say what was done. Raise an error unless the planner is sure to obey."""
    consequence = NOT_RESUMED if position == "running" else MAY_GO_ON
    try:
        configuration, settings = load_last_good(config)
    except InputError as error:
        raise InputError(f"{error}\nNo last good configuration was found. {consequence}") from None

    from gpuplan.controller.switching import switch_planner

    switched = switch_planner(settings, position)
    configuration.keep_copy()  # The state folder may be new.
    _report(switched.released)
    if switched.failure:
        raise GpuplanError(f"{switched.failure}\n{consequence}")
    if switched.note:
        print(switched.note)
    return switched.released


def _report(released: "ReleaseResult") -> None:
    for line in (*released.done, *released.left):
        print(line, flush=True)
    for line in released.failed:
        print(f"Not recovered: {line}", file=sys.stderr, flush=True)
