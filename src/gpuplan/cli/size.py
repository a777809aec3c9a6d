"""`gpuplan size`: the smallest cluster that meets the targets."""

import math
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli import options
from gpuplan.cli.options import DEFAULT_CONFIG, Config
from gpuplan.cli.replay import CaseFolder, From, Until, open_case
from gpuplan.model.errors import InputError

if TYPE_CHECKING:
    from gpuplan.simulation.case import Case
    from gpuplan.simulation.sizing import SizingResult, SizingTargets, SizingTrial
    from gpuplan.simulation.sizing.assumptions import Assumptions
    from gpuplan.simulation.sizing.search import SizeSearch

SIZE_OUT = Path("gpuplan-size")
JSON_FILE, PAGE = "size.json", "size.html"
DEFAULT_MEAN_WAIT_HOURS = 1.0
MOST_PERIODS = 52

_target = partial(typer.Option, rich_help_panel="Targets")
_swept = partial(typer.Option, rich_help_panel="What to try")
_assumed = partial(typer.Option, rich_help_panel="What to assume")


def size(
    case: CaseFolder = None,
    config: Config = DEFAULT_CONFIG,
    out: Annotated[Path, typer.Option(help="The folder for size.html and size.json.")] = SIZE_OUT,
    start: From = None,
    until: Until = None,
    mean_wait: Annotated[
        float | None,
        _target(metavar="HOURS", help="The longest mean wait allowed. It is 1 if no wait target is given."),
    ] = None,
    p99_wait: Annotated[
        float | None, _target(metavar="HOURS", help="The longest 99th percentile wait allowed.")
    ] = None,
    unmet: Annotated[
        str | None,
        _target(
            metavar="PERCENT",
            help="The most demand that each service may leave unserved. By default, what its `served` "
            "leaves: 0.5% for 99.5%.",
        ),
    ] = None,
    nodes: Annotated[
        list[str] | None,
        _swept(
            metavar="GROUP=COUNTS",
            help="The node counts to try, like node=4,6,8 or 4-8. Repeat it for other groups, and every "
            "combination is tried. By default, from half to twice today's counts, after growth.",
        ),
    ] = None,
    served: Annotated[
        str | None,
        _swept(
            metavar="PERCENTS",
            help="Values of `served` for the planner to aim at, like 99%,99.9%. They do not move --unmet.",
        ),
    ] = None,
    refine: Annotated[
        bool | None,
        _swept(
            "--refine/--no-refine",
            help="Narrow the answer down to a node. By default, unless --nodes is given.",
            show_default=False,
        ),
    ] = None,
    periods: Annotated[
        int, _swept(metavar="COUNT", help="Cut the replay into this many periods, for a range.")
    ] = 1,
    checkpointing: Annotated[
        bool, _swept(help="Find what making every job checkpointable would add.")
    ] = True,
    job_growth: Annotated[
        str | None,
        _assumed(metavar="GROWTH", help="Growth in the jobs' GPU-hours, like 50% or 1.5x, up to 10x."),
    ] = None,
    demand_growth: Annotated[
        str | None,
        _assumed(metavar="GROWTH", help="Growth in every service's demand, like 50% or 1.5x, up to 10x."),
    ] = None,
    failure_rate: Annotated[
        float | None,
        _assumed(metavar="RATE", help="Failures of one node in a year. One real cluster had 1.6."),
    ] = None,
    repair_time: Annotated[
        str | None, _assumed(metavar="DURATION", help="How long a failed node is down. By default 133h.")
    ] = None,
    seed: Annotated[
        int | None, _assumed(metavar="NUMBER", help="Decides which nodes fail, and when. By default 0.")
    ] = None,
    checkpoint_interval: Annotated[
        str | None,
        _assumed(
            metavar="DURATION",
            help="The time between checkpoints of jobs made checkpointable. By default 30m.",
        ),
    ] = None,
    restart_time: Annotated[
        str | None, _assumed(metavar="DURATION", help="How long such a job takes to restart. By default 5m.")
    ] = None,
    dask: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS",
            help="Replay on this Dask scheduler's workers. Each needs one thread, and the same Python and "
            "gpuplan, with its `dask` extra. Your history travels through the scheduler.",
        ),
    ] = None,
    columns: options.Columns = None,
    time_zone: options.TimeZone = None,
    dates: options.Dates = None,
    origin: options.Origin = None,
    duration_unit: options.DurationUnit = None,
    service: options.Service = None,
) -> None:
    """Find the smallest cluster that meets your targets, under gpuplan and under first fit.

    It replays one workload on clusters of several sizes. It exits with 0 even if no cluster meets the
    targets. The sweep runs on a Prefect server of its own, under `--out`, so it holds up no installation.

    To try --dask on one machine, run `dask scheduler --host 127.0.0.1 --dashboard-address 127.0.0.1:8787` and
    `dask worker tcp://127.0.0.1:8786 --host 127.0.0.1 --nworkers 2 --nthreads 1`, and give `--dask
    tcp://127.0.0.1:8786`. Workers need neither your files nor a route to Prefect, and TLS comes from Dask's
    own configuration.

    The sweep runs as many replays at once as the workers had threads when it began. Only its first round has
    many replays, so on many workers --nodes with a full range is quicker. One failed replay ends the sweep,
    and nothing is kept for the next run.
    """
    for flag, hours in {"--mean-wait": mean_wait, "--p99-wait": p99_wait}.items():
        if hours is not None and not 0 <= hours < math.inf:
            raise InputError(f"{flag}: must be a number of hours, 0 or more.")
    if mean_wait is None and p99_wait is None:
        mean_wait = DEFAULT_MEAN_WAIT_HOURS
    if not 1 <= periods <= MOST_PERIODS:
        raise InputError(f"--periods: give a count from 1 to {MOST_PERIODS}.")
    given = options.read_options(columns, time_zone, dates, origin, duration_unit, service)

    from gpuplan.simulation.sizing import SizingTargets, assumptions, summarize, sweep_options, unmet_limits
    from gpuplan.simulation.sizing.growth import grown
    from gpuplan.simulation.sizing.periods import split
    from gpuplan.simulation.sizing.search import SizeSearch
    from gpuplan.simulation.sizing.trials import limits_alone

    assumed = assumptions.Assumptions(
        assumptions.read_growth(job_growth, demand_growth),
        assumptions.read_failures(failure_rate, repair_time, seed),
        assumptions.read_checkpoints(checkpointing, checkpoint_interval, restart_time),
    )
    recorded = open_case(case, config, start, until, given)
    recorded.require_jobs()
    if assumed.growth.demand != 1 and not recorded.settings.services:
        raise InputError("--demand-growth: there is no service to apply it to. Leave it out.")
    targets = SizingTargets(mean_wait, p99_wait, unmet_limits(recorded.settings, unmet))
    first = sweep_options(recorded.settings, nodes or (), served, assumed.growth)
    cases = [grown(period, assumed.growth) for period in split(recorded, periods)]
    limits = limits_alone(cases, targets)
    is_free = not nodes and refine is not False
    search = SizeSearch(
        first,
        refine=not nodes if refine is None else refine,
        go_lower=is_free,
        go_higher=is_free and not limits.misses,
        with_checkpoints=checkpointing and bool(assumptions.unstoppable(recorded)),
    )
    trials = _sweep(cases, targets, assumed, search, out, dask)

    from gpuplan.reports.replay_fidelity import fidelity_warning

    _show_sizing(
        summarize(recorded, targets, trials, assumed, cases, limits, fidelity_warning(recorded)), out
    )


def _sweep(
    periods: "list[Case]",
    targets: "SizingTargets",
    assumed: "Assumptions",
    search: "SizeSearch",
    out: Path,
    dask: str | None,
) -> "list[SizingTrial]":
    from gpuplan.cli.terminal import progress_bars
    from gpuplan.controller.supervision.processes import interrupt_on_termination
    from gpuplan.controller.supervision.servers import connect
    from gpuplan.controller.supervision.sweep_workers import DaskWorkers, LocalWorkers, Workers
    from gpuplan.reports.pages import make_folder

    make_folder(out, (JSON_FILE, PAGE))
    interrupt_on_termination()
    workers: Workers = LocalWorkers(periods) if dask is None else DaskWorkers(periods, dask)
    # Holding the installation's own Prefect server for a whole sweep would make its replans wait.
    with closing(workers), progress_bars() as on_progress, connect(out.resolve() / ".gpuplan") as wait:
        on_progress("Starting", 0)
        from gpuplan.flows.size import sweep

        wait()
        on_progress("Starting", 1)
        return sweep(workers, len(periods), targets, assumed, search, on_progress)


def _show_sizing(sizing: "SizingResult", out: Path) -> None:
    from gpuplan.cli.terminal import print_points, print_table
    from gpuplan.reports.pages import writing_to
    from gpuplan.reports.sizing import summary_tables, trial_tables, write_size_json, write_size_page
    from gpuplan.reports.sizing_findings import assumptions, conclusion, details, warnings
    from gpuplan.simulation.sizing import BASELINE, PLANNER

    with writing_to(out):
        write_size_json(sizing, out / JSON_FILE)
        write_size_page(sizing, out / PAGE)
    print_points([conclusion(sizing), *(f"Warning: {warning}" for warning in warnings(sizing))])
    typer.echo()
    print_points([*details(sizing), *assumptions(sizing)])
    for table in [*summary_tables(sizing), *trial_tables(sizing, (PLANNER, BASELINE))]:
        print_table(table)
    typer.echo(f"\nReport: {out / PAGE}")
