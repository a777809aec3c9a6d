"""`gpuplan demo`: a replay, both flows and the report, on a simulated cluster."""

import shlex
import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuplan.cli.options import warn
from gpuplan.cli.report import print_report
from gpuplan.model.errors import InputError

if TYPE_CHECKING:
    from gpuplan.config.settings import Settings
    from gpuplan.simulation.case import Case

MARKER = ".gpuplan-demo"
# A busy day, from before its first jobs until the night has emptied the queue. A quiet one gains far less.
REPLAY_START = datetime(2026, 3, 2, 4, tzinfo=UTC)
HISTORY_DAYS = 14
LARGEST_GROWING = 4
PLANNED_STEPS = 3


def demo(
    folder: Annotated[
        Path, typer.Option("--dir", help="Where the demo keeps everything that it makes.")
    ] = Path("gpuplan-demo"),
) -> None:
    """See it all work, on a simulated cluster with a synthetic history. It needs no setup.

    It replays a busy day in full mode, runs the retrain and replan flows, and writes a usage report. It takes
    only an empty folder or an earlier demo's. A second run keeps the state, and any edits to the
    configuration.
    """
    config = _prepare(folder)

    from gpuplan.cli.terminal import print_points
    from gpuplan.config.settings import Settings
    from gpuplan.controller.supervision.servers import connect
    from gpuplan.reports.usage.generate import write_report

    settings = Settings.load(config)
    gpus = sum(node.gpus for node in settings.cluster_nodes())
    print(f"A simulated cluster of {gpus} GPUs. All of its jobs and demand are synthetic.")
    # The replay needs no server, so it runs while Prefect starts.
    with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
        print("\n1. Replaying a busy day in full mode, beside the usual schedulers", flush=True)
        highlights = _replay(settings, folder / "replay")
        _plan_the_last_steps(settings)
        wait_for_server()
        _run_flows(settings, config, folder / "grid.svg")
    print("\n4. The report: savings, hours, bill, waste and triage", flush=True)
    print_report(write_report(settings, folder / "report"), folder / "report")
    print(f"Chart of the plan: {folder / 'grid.svg'}\n\n5. What the planner did in the replay")
    print_points(highlights)
    print("\nTo open the dashboard, Prefect and MLflow, and keep planning:")
    print(f"  gpuplan up --config {shlex.quote(str(config))}")


def _prepare(folder: Path) -> Path:
    """Take an empty folder, or an earlier demo's with any edits to its configuration."""
    from gpuplan.storage.state_folder import writable_folder

    if any(writable_folder(folder).iterdir()) and not (folder / MARKER).exists():
        raise InputError(f"{folder}: holds files that are not the demo's. Name a new folder with --dir.")
    (folder / MARKER).touch()
    config = folder / "gpuplan.yaml"
    if not config.exists():
        config.write_bytes(Path(__file__).with_name("demo.yaml").read_bytes())
    return config


def _replay(settings: "Settings", out: Path) -> list[str]:
    """Print the comparison, and return its highlights."""
    from gpuplan.cli.replay import show_replay
    from gpuplan.reports.replay_highlights import milp_decision, saving, stopped_job
    from gpuplan.simulation.policies import POLICIES

    print("Training jobs save checkpoints, and the small ones may run on twice their GPUs.\n", flush=True)
    found = show_replay(_case(settings), out, ["full"], in_detail=False)
    ours, first_fit = (found.figures[POLICIES[name].title] for name in ("full", "first-fit"))
    return [milp_decision(found.trace), stopped_job(found.trace, ours), saving(found.trace, ours, first_fit)]


def _case(settings: "Settings") -> "Case":
    """A fixed day, so that every demo shows the same comparison."""
    from gpuplan.model.units import DAY
    from gpuplan.simulation.case import Case
    from gpuplan.simulation.loading import without_starts
    from gpuplan.simulation.synthetic.demand import synthetic_demand
    from gpuplan.simulation.synthetic.jobs import synthetic_jobs

    start, simulation = REPLAY_START.timestamp(), settings.simulation
    since, end = start - HISTORY_DAYS * DAY, start + DAY
    jobs = without_starts(synthetic_jobs(settings, since, end, simulation.seed, simulation.job_load))
    training = jobs["kind"] == "training"
    may_grow = training & (jobs["gpus"] <= LARGEST_GROWING)
    jobs = jobs.assign(checkpointable=training, max_gpus=jobs["max_gpus"].mask(may_grow, 2 * jobs["gpus"]))
    demand = synthetic_demand(settings, since, end, simulation.seed)
    return Case(settings, start, end, jobs, demand, synthetic=True)


def _plan_the_last_steps(settings: "Settings") -> None:
    """Run a new simulated cluster for some hours up to now, so that there are savings to show."""
    from gpuplan.controller.writer import commit
    from gpuplan.installation import open_installation
    from gpuplan.training.champions import Models

    now, models = time.time(), Models()
    with open_installation(settings) as installation:
        if settings.managers or installation.history.has_jobs():
            return
        for step in range(-PLANNED_STEPS, 0):
            commit(replace(installation, clock=partial(float, now + step * settings.step_seconds)), models)


def _run_flows(settings: "Settings", config: Path, chart: Path) -> None:
    from gpuplan.controller.replan_outcome import save_chart
    from gpuplan.controller.savings import refresh_savings
    from gpuplan.flows.replan import replan
    from gpuplan.flows.retrain import retrain
    from gpuplan.installation import open_installation

    print("\n2. The retrain flow: backtest, log to MLflow, register", flush=True)
    for retrained in retrain(str(config.absolute())):
        print(retrained.summary())
        warn(retrained.warnings)
    print("\n3. The replan flow: forecast, solve, commit one step", flush=True)
    replanned = replan(str(config.absolute()))
    print(replanned.summary())
    warn(replanned.warnings)
    save_chart(settings, replanned.committed, chart)
    # The retrain flow replayed the waits a step ago, and the dashboard should agree with the report.
    with open_installation(settings, read_only=True) as installation:
        refresh_savings(installation, may_take_long=True)
