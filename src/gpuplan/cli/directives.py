"""The commands with which an operator steers the plan. Each stores a directive, or takes one back."""

import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli.options import DEFAULT_CONFIG, Config, load_last_good, warn
from gpuplan.model.errors import GpuplanError, InputError

if TYPE_CHECKING:
    from gpuplan.controller.directives.giving import Change, Operator
    from gpuplan.installation import Installation

Job = Annotated[
    str, typer.Argument(metavar="JOB", help="Its id, as `gpuplan status` shows it, or a Slurm array's.")
]
DryRun = Annotated[
    bool,
    typer.Option(
        "--dry-run", help="Change nothing. Show who would start when, and what services would risk."
    ),
]
Note = Annotated[
    str, typer.Option(metavar="TEXT", help="Why, for `status` and the audit log.", show_default=False)
]
From = Annotated[
    str | None,
    typer.Option(
        "--from", metavar="TIME", help="When it begins, like 2026-03-02T22:00 in local time. By default, now."
    ),
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="When it ends. Or give --hours.")]
Hours = Annotated[float | None, typer.Option(metavar="N", help="How long it lasts.")]


def priority(
    job: Job,
    value: Annotated[
        float, typer.Argument(metavar="PRIORITY", help="1 is usual. At 2, its wait counts double.")
    ],
    dry_run: DryRun = False,
    note: Note = "",
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Raise or lower one job's priority.

    It counts in the order of the queue, and in who is stopped for whom. A team's max_priority does not limit
    it. It lasts until the job ends or is given another priority.
    """
    _run(config, dry_run, note, lambda operator: operator.prioritize(job, value))


def hold(job: Job, dry_run: DryRun = False, note: Note = "", config: Config = DEFAULT_CONFIG) -> None:
    """Keep a waiting job from starting, until `gpuplan unhold`.

    The jobs that depend on it wait too, and it keeps its age in the queue. Its owner sees the --note. Only a
    job that gpuplan starts can be held. A hold lapses when its job has been gone for a week, and is not for
    a later job that takes the same name.
    """
    _run(config, dry_run, note, lambda operator: operator.hold(job))


def unhold(job: Job, dry_run: DryRun = False, note: Note = "", config: Config = DEFAULT_CONFIG) -> None:
    """Let a job go that `gpuplan hold` has held."""
    _run(config, dry_run, note, lambda operator: operator.unhold(job))


def approve(job: Job, dry_run: DryRun = False, note: Note = "", config: Config = DEFAULT_CONFIG) -> None:
    """Let a job start that waits for approval because of its cost.

    A job is costed at its GPUs times its time limit, in the dearest pool that it may use. With no limit, the
    90th percentile of its forecast run time is taken. An array is costed and approved whole. A job whose GPUs
    or time limit grow afterwards needs approval again.
    """
    _run(config, dry_run, note, lambda operator: operator.approve(job))


def drain(
    nodes: Annotated[
        list[str], typer.Argument(metavar="NODE...", help="Names, or ranges like 'gpu[01-04]'.")
    ],
    start: From = None,
    until: Until = None,
    hours: Hours = None,
    close: Annotated[
        bool, typer.Option("--close", help="Also close them in Slurm or Kubernetes, to all other work.")
    ] = False,
    dry_run: DryRun = False,
    note: Note = "",
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Keep jobs and services off nodes for a window. Running jobs are left to end.

    A job starts there only if it is likely to end first, and services move off beforehand.

    --close acts even in shadow mode. On Slurm it makes a maintenance reservation, which needs an Operator's
    rights. On Kubernetes it cordons the nodes for the window, which needs the Helm chart's closeNodes. The
    planner cordons and uncordons them, so that waits while it is down, paused or released, but `gpuplan undo`
    opens them at once. It leaves alone a node that someone else had cordoned, and closes again one that
    someone opens. A cordon on a spot node counts as its notice, so its jobs are stopped.
    """
    window = _window(start, until, hours)
    _run(config, dry_run, note, lambda operator: operator.drain(nodes, *window, close))


def announce(
    service: Annotated[str, typer.Argument(metavar="SERVICE", help="Its name in the configuration.")],
    start: From = None,
    until: Until = None,
    hours: Hours = None,
    factor: Annotated[
        float, typer.Option(metavar="X", help="How many times the usual demand to expect.")
    ] = 1,
    gpus: Annotated[float, typer.Option(metavar="N", help="GPUs of demand to expect besides.")] = 0,
    dry_run: DryRun = False,
    note: Note = "",
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Tell the planner of an event, such as a launch, that will change a service's demand.

    The service expects its usual demand times --factor, plus --gpus. It still holds no more than its
    max_gpus, and grows no faster than its swap_cap. The forecasts do not learn from the event's hours, unless
    it is undone. A service may have one announced event at a time.
    """
    window = _window(start, until, hours)
    _run(config, dry_run, note, lambda operator: operator.announce(service, *window, factor, gpus))


def undo(
    directive: Annotated[
        int, typer.Argument(metavar="ID", help="The directive's number in `gpuplan status`.")
    ],
    dry_run: DryRun = False,
    note: Note = "",
    config: Config = DEFAULT_CONFIG,
) -> None:
    """Take back a priority, a hold, an approval, a drain or an announcement."""
    _run(config, dry_run, note, lambda operator: operator.undo(directive))


def _window(start: str | None, until: str | None, hours: float | None) -> tuple[float, float]:
    from gpuplan.model.units import HOUR

    begins = time.time() if start is None else _time("--from", start)
    if until is not None and hours is None:
        return begins, _time("--until", until)
    if until is None and hours is not None:
        return begins, begins + hours * HOUR
    raise InputError("Say when it ends, with either --until or --hours.")


def _time(option: str, text: str) -> float:
    """A time with no offset is in this machine's zone, as those that `status` shows are."""
    try:
        moment = datetime.fromisoformat(text)
        instant, other = (moment.replace(fold=fold).timestamp() for fold in (0, 1))
    except (ValueError, OverflowError):
        raise InputError(f"{option}: {text!r} is not a time. Write it like 2026-03-02T22:00.") from None
    if instant != other:
        raise InputError(f"{option}: the clocks change at {text}. Add its offset from UTC, like +01:00.")
    if instant < 0:
        raise InputError(f"{option}: {text!r} is before 1970. Check the year.")
    return instant


def _run(config: Path, dry_run: bool, note: str, command: "Callable[[Operator], Change]") -> None:
    _, settings = load_last_good(config)

    from gpuplan.controller.directives.giving import carry_out
    from gpuplan.controller.status.overview import read_basic_status
    from gpuplan.controller.status.views import MODES
    from gpuplan.installation import open_installation

    with open_installation(settings, read_only=True) as installation:
        if dry_run:
            return _try_out(installation, note, command)
        change, failure = carry_out(installation, note, command)
    _print_change(change, "Undid")
    if change.given:
        print(f"To take it back:  gpuplan undo {change.given.id}")
    status = read_basic_status(settings, time.time(), None)
    if not status.planner.alive:
        warn([f"No planner is running with {settings.state_dir}. This holds from the next cycle or replan."])
    elif status.mode != "apply":
        warn([f"The mode is {status.mode}: {MODES[status.mode]}"])
    if failure:
        raise GpuplanError(f"The nodes were not closed or opened, and each cycle will try again. {failure}")
    return None


def _try_out(installation: "Installation", note: str, command: "Callable[[Operator], Change]") -> None:
    from gpuplan.controller.directives.giving import Operator

    change = command(operator := Operator(installation, note))

    from gpuplan.cli.terminal import print_table
    from gpuplan.controller.directives.preview import preview, preview_tables
    from gpuplan.reports.formatting import sentence
    from gpuplan.training.champions import load_models

    models = load_models(installation)
    warn(models.failures)
    found = preview(installation, models, operator.before, change.applied_to(operator.before))
    print("A dry run: nothing was changed.")
    _print_change(change, "Would undo")
    if not found.moves:
        print("No job would start sooner or later.")
    for table in preview_tables(found):
        print_table(table)
    warn(sentence(warning, found.time) for warning in found.warnings)


def _print_change(change: "Change", undone: str) -> None:
    from gpuplan.reports.formatting import sentence

    for each in change.undone:
        print(sentence(f"{undone} directive {each.id}: {each.instruction}", time.time()))
    if change.given:
        print(sentence(f"Directive {change.given.id}: {change.given.instruction}", time.time()))
