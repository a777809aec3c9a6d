"""Write the fixtures of release 0.1 (commit 0febf0a), with that release's own code. All data is synthetic.

To run it again, install that commit in a clone of its own, and then from the root of this repository:

    CLONE/.venv/bin/python -m tests.compatibility.release_0_1.write_fixtures

The imports below are that release's, so they must not follow later moves and renames. It writes:

- `installations.tar.xz`: two installations. `simulated` has the simulated cluster, its history and both
  champions. `connected` is configured for Kubernetes, and has a value in every stored column and field.
- `recorded.json`: what the release answered when it was given those, and the other files in this folder.
"""

import getpass
import json
import lzma
import os
import re
import shutil
import socket
import sqlite3
import sys
import tarfile
import tempfile
from collections import defaultdict
from contextlib import closing
from dataclasses import MISSING, is_dataclass, replace
from dataclasses import fields as dataclass_fields
from pathlib import Path

import pandas as pd
import yaml
from gpuplan.control import memory
from gpuplan.domain.cluster import Node
from gpuplan.domain.outage import Maintenance
from gpuplan.domain.plan import PlacedJob, Plan, Proposal, ServiceHolding, StoredExplanation, WaitingJob
from gpuplan.domain.snapshot import Reading, Snapshot, StartJob, StopJob
from gpuplan.domain.units import DAY, HOUR
from gpuplan.domain.workloads import Attempt, Submission
from gpuplan.forecasting.demand import training
from gpuplan.forecasting.run_time import fitting
from gpuplan.history.jobs import job_table, to_times
from gpuplan.replay.case import CaseFile, load_case
from gpuplan.replay.sizing import run_trial, summarize
from gpuplan.replay.sizing_options import options, unmet_limits
from gpuplan.reporting.size_page import write_size_json
from gpuplan.reporting.size_results import Targets
from gpuplan.reporting.status import Accuracy
from gpuplan.runtime import sampling
from gpuplan.runtime.drift import note_retrain
from gpuplan.runtime.installation import open_installation
from gpuplan.runtime.learners import read_learners
from gpuplan.runtime.models import load_models
from gpuplan.runtime.retraining import retrain_model
from gpuplan.runtime.writer import commit
from gpuplan.storage.applied import note_applied
from gpuplan.storage.state import Band, Basis, State
from gpuplan.storage.switch import beat
from prefect.types.entrypoint import EntrypointType
from pydantic import BaseModel

from gpuplan.cli.app import app
from gpuplan.config.problem_file import ProblemFile
from gpuplan.config.settings import Settings
from gpuplan.flows.replan import replan
from gpuplan.flows.retrain import retrain
from gpuplan.storage import registry
from gpuplan.storage.audit import Entry
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.journal import Journal, Solve
from gpuplan.storage.utilization import Utilization
from tests.compatibility import probes
from tests.compatibility.probes import NOW, RELEASE, WRITTEN_IN, output

STEP_START = NOW - 60
SIMULATED = {
    "state_dir": "state",
    "step_minutes": 60,
    "nodes": [{"name": "node", "count": 2, "gpus": 8}],
    "pools": [{"gpu_type": "A100", "price": 1.5}],
    "services": [
        {"name": "chat", "team": "product", "min_gpus": 1, "max_gpus": 6, "swap_cap": 2, "warmup_minutes": 2}
    ],
    "planning": {"horizon_hours": 4},
}
CONNECTED = {
    "state_dir": "state",
    "step_minutes": 60,
    "nodes": [{"name": "node", "count": 2, "gpus": 8, "pool": "a100"}],
    "pools": [{"name": "a100", "gpu_type": "A100", "price": 1.5}],
    "services": [
        {"name": "chat", "pool": "a100", "max_gpus": 4, "swap_cap": 2, "deployment": "a/chat", "apply": True},
        {"name": "code", "pool": "a100", "max_gpus": 2, "swap_cap": 2, "deployment": "a/code"},
    ],
    "teams": [{"name": "vision", "namespaces": ["imaging"], "max_priority": 3}],
    "queues": [{"name": "batch", "apply": True}, {"name": "trial"}],
    "kubernetes": {"kubeconfig": "no-such-kubeconfig"},
    "planning": {"horizon_hours": 4},
}


def full_job(job_id, submitted, pool="a100", **changes):
    job = Submission(
        job_id,
        submitted,
        gpus=2,
        kind="training",
        priority=2.0,
        team="vision",
        limit_seconds=8 * HOUR,
        max_gpus=4,
        gpus_per_node=2,
        pools=(pool,),
        description={"name": "tune", "user": "user-1", "params_b": 7.0, "gradient_checkpointing": True},
        queue="batch",
        nodes=("node-0",),
        gpu_memory_gb=40.0,
        cpus=8.0,
        memory_gb=64.0,
        earliest=submitted + 30,
        deadline=submitted + DAY,
        after=("prepare",),
        checkpointable=True,
        manager="kubernetes",
    )
    return replace(job, **changes)


def full_state():
    """A state in which every field of every class has, somewhere, a value other than its default."""
    leaving = full_job("leaving", NOW - 3 * HOUR, managed=False)
    snapshot = Snapshot(
        NOW,
        [Node("node-0", 8, "a100", "east", 96.0, 1024.0), Node("node-1", 8, "a100", state="drained")],
        waiting=[
            full_job("imaging/later", NOW - 900),
            full_job("stuck", NOW - 800),
            full_job("unplaced", NOW - 700, queue="trial", team="speech"),
        ],
        running=[
            Attempt(full_job("train", NOW - 2 * HOUR), NOW - HOUR, {"node-0": 2}, number=1),
            Attempt(leaving, NOW - 2 * HOUR, {"node-0": 2}, 0, NOW - 5, "failed", remnant=True),
        ],
        holdings={"chat": {"node-1": 2}, "code": {"node-1": 1}},
        readings={"chat": Reading(2.5, 0.5)},
        maintenance=[Maintenance("firmware", NOW + DAY, NOW + 2 * DAY, ("node-1",))],
        stuck={"stuck": "Its image cannot be pulled."},
        saturated=frozenset({"chat"}),
        blind=frozenset({"code"}),
        warnings=["A synthetic warning of the snapshot."],
    )
    remembered = memory.Memory(
        step_start=STEP_START,
        swaps_spent={"chat": 1},
        warming={"chat": memory.Warming(1, NOW + 120)},
        standing=Proposal(("imaging/later", "unplaced"), {"imaging/later": 2}),
        promises={"imaging/later": memory.Promise(NOW + HOUR, NOW + 3 * HOUR)},
        reservations={"a100": memory.Reservation("unplaced", ("node-0",), NOW + 5 * HOUR)},
        records={"chat": memory.ServiceRecord(2.25, 17, 0.125)},
        usage=memory.Usage(NOW - 10, {"vision": 40.5}, {"vision": 2}),
        bookings={
            "imaging/later": memory.Booking(STEP_START + 2 * HOUR, STEP_START + 4 * HOUR, ("node-0",), 2),
            "unplaced": None,
        },
        routes={"chat": memory.Route({"node-1": 3}, (3, 2, 2))},
        backoffs={"stuck": memory.Backoff(NOW + 600, 2, "Its image cannot be pulled.")},
        surges={"chat": NOW - 30},
    )
    band = Band((1.0, 1.5, 1.0, 0.5), (1.5, 2.0, 1.5, 1.0), (2.0, 2.5, 2.0, 1.5), (2, 3, 2, 2))
    basis = Basis(
        snapshot,
        remembered,
        STEP_START,
        HOUR,
        {"train": 2, "imaging/later": 2},
        {"chat": band, "code": band},
        ("A synthetic warning of the cycle.",),
    )
    starts = {"imaging/later": 2, "stuck": 5, "unplaced": 9}
    told = StoredExplanation(starts, {job: f"A synthetic reason why {job} waits." for job in starts})
    gpus = ("node-0/0", "node-0/1")
    plan = Plan(
        "full",
        12.5,
        (PlacedJob("train", 0, gpus, stop=2), PlacedJob("imaging/later", 2, gpus)),
        (WaitingJob("stuck", told), WaitingJob("unplaced", told)),
        (
            ServiceHolding("chat", (("node-1/0", "node-1/1"),) * 4),
            ServiceHolding("code", (("node-1/2",),) * 4),
        ),
        bound=13.0,
        warnings=("A synthetic warning of the plan.",),
        explanation=told,
    )
    return State(basis, plan)


def require_every_field(value):
    """Fail unless each field of each class inside `value` differs from its default at least once."""
    differs = defaultdict(bool)

    def visit(item):
        if isinstance(item, BaseModel):
            defaults = {
                n: f.get_default(call_default_factory=True) for n, f in type(item).model_fields.items()
            }
        elif is_dataclass(item):
            defaults = {
                f.name: f.default if f.default_factory is MISSING else f.default_factory()
                for f in dataclass_fields(item)
            }
        else:
            for part in (
                item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
            ):
                visit(part)
            return
        for name, default in defaults.items():
            differs[type(item).__name__, name] |= name == "version" or getattr(item, name) != default
            visit(getattr(item, name))

    visit(value)
    assert all(differs.values()), [field for field, found in differs.items() if not found]


def configure(name, document):
    config = WRITTEN_IN / name / "gpuplan.yaml"
    config.parent.mkdir(exist_ok=True)
    config.write_text("# A synthetic installation.\n" + yaml.safe_dump(document))
    return config


def write_simulated():
    settings = Settings.load(configure("simulated", SIMULATED))
    # Few trees and a short past of samples keep the archive small.
    fitting.BOOSTING["num_iterations"], training.MOST_ROUNDS = 12, 6
    sampling.MOST_SYNTHETIC_GPU_SECONDS = 16 * 14 * DAY
    # MLflow records where the wrapper was copied from.
    registry.WRAPPER = Path(shutil.copy(registry.WRAPPER, tempfile.gettempdir()))
    with open_installation(settings, lambda: NOW) as installation:
        for learner in read_learners(installation):
            result = retrain_model(settings, learner)
            assert result.promoted, result.reason
        note_retrain(settings.state_dir, NOW)
        models = load_models(installation)
        assert models.run_time.model.booster.num_trees() and models.run_time.model.manifest.blend
        assert models.demand.model.boosters
        sampling.keep_samples(installation)
        commit(installation, models)

        # A stopped job, and one that has yet to arrive, fill the fields that a first cycle leaves empty.
        cluster = installation.cluster._cluster
        job_id, attempt = next(iter(cluster.state.running.items()))
        cluster.submit(full_job("arriving", NOW + HOUR, "default", managed=False), HOUR, "failed")
        installation.cluster.apply([StopJob(job_id), StartJob(job_id, attempt.nodes)])
        assert all(getattr(cluster.state, field.name) for field in dataclass_fields(cluster.state))


def write_connected():
    config = configure("connected", CONNECTED)
    settings, state = Settings.load(config), full_state()
    require_every_field(state)
    with open_database(settings) as engine:
        history, journal, earlier = History(engine, "real"), Journal(engine), NOW - 10 * DAY
        attempts = [
            Attempt(full_job("ended", earlier), earlier + 60, {"node-0": 2}, 0, earlier + HOUR, "preempted"),
            Attempt(
                full_job("ended", earlier), earlier + 2 * HOUR, {"node-0": 2}, 1, earlier + DAY, "completed"
            ),
            Attempt(
                full_job("shadowed", NOW - 4 * HOUR), NOW - 3 * HOUR, {"node-0": 2}, 0, NOW - 99, "timeout"
            ),
        ]
        history.add_jobs(job_table(attempts, (), NOW))
        times = to_times(pd.Series([earlier, STEP_START]))
        measures = {"gpus": 1.5, "requests_per_second": 20.0, "tokens_per_second": 900.0, "replicas": 2.0}
        history.add_demand(pd.DataFrame({"time": times, "service": "code", **measures}))
        owner = {"node": "node-0", "gpu": "1", "mig": "3", "namespace": "imaging", "pod": "p", "job": "ended"}
        measures = {"busy": 0.75, "tensor": 0.25, "memory_gb": 30.0, "cpu": 0.5, "step_seconds": 1.25}
        times = to_times(pd.Series([earlier + 3 * HOUR + 10, earlier + 3 * HOUR + 20, NOW]))
        samples = Utilization(engine, "real")
        samples.add(pd.DataFrame({"time": times, **owner, **measures}))
        samples.fold(NOW)

        entries = [
            Entry(NOW - HOUR, "apply", "replan", "start", "train", {"node-0": 2}),
            Entry(NOW - 600, "apply", "arrival", "start", "stuck", {"node-0": 2}),
        ]
        applied, refused = journal.add_intent("apply", state, entries)
        journal.settle({applied: None, refused: "Its image cannot be pulled."}, NOW - 590)
        shadowed = Entry(NOW - 3.5 * HOUR, "shadow", "arrival", "start", "shadowed", {"node-0": 2})
        journal.add_intent("shadow", state, [shadowed])
        journal.put_solve(Solve(NOW - 20, state.basis.memory.standing, 0.04))
        accuracy = Accuracy(
            time=NOW, forecaster="demand", miss="31%", trial_miss="12%", p90_coverage=0.6, drifted=True
        )
        journal.put("accuracy", [accuracy.model_dump()])
        journal.put("worsened", {"time": NOW, "count": 3})

    # February is closed at one price, and then corrected to another.
    report = ["report", "--config", config, "--month", "2025-02", "--out", Path(tempfile.mkdtemp())]
    configure("connected", CONNECTED | {"pools": [{"name": "a100", "price": 1.0}]})
    output(*report)
    configure("connected", CONNECTED)
    output(*report, "--reissue")
    note_applied(settings)
    for pulse in ("planner", "watchdog"):
        beat(settings.state_dir, pulse)
    for command in ("pause", "resume", "pause"):
        output(command, "--config", config)


def write_archive():
    def anonymous(member):
        # MLflow's charts are most of its size, and nothing reads them back.
        if member.name.endswith((".png", ".lock", "__pycache__")):
            return None
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", int(NOW)
        return member

    for database in WRITTEN_IN.glob("*/state/**/*.db"):
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("VACUUM")
    path = RELEASE / "installations.tar.xz"
    with tarfile.open(path, "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for name in ("simulated", "connected"):
            archive.add(WRITTEN_IN / name, name, filter=anonymous)
    return lzma.decompress(path.read_bytes())


def write_sweep(case, out):
    """What `gpuplan size` writes, without its Prefect server."""
    targets = Targets(None, 8.0, unmet_limits(case.settings))
    trials = [run_trial(case, targets, option) for option in options(case.settings, ["1"], "99%")]
    out.mkdir()
    write_size_json(summarize(case, targets, trials), out / "size.json")


def record():
    out, case = Path(tempfile.mkdtemp()), RELEASE / "case"
    simulated, connected = (WRITTEN_IN / name / "gpuplan.yaml" for name in ("simulated", "connected"))
    settings = Settings.load(RELEASE / "every-key.yaml")
    require_every_field(settings)
    require_every_field(ProblemFile.load(RELEASE / "problem.yaml"))
    plan = json.loads(output("plan", RELEASE / "problem.yaml", "--json", "--mode", "full"))
    recorded = {
        "command line": probes.command_line(app),
        "every key": settings.model_dump(mode="json"),
        "case": CaseFile.load(case / "case.json").model_dump(mode="json", exclude={"state_dir"}),
        "plan": plan,
        "commands": {name: probes.json_output(name, WRITTEN_IN) for name in probes.JSON_COMMANDS},
        "plain mlflow": probes.plain_mlflow_forecasts(WRITTEN_IN / "simulated" / "state"),
        "deployments": {
            flow.name: flow.to_deployment("gpuplan", entrypoint_type=EntrypointType.MODULE_PATH).entrypoint
            for flow in (replan, retrain)
        },
    }
    with probes.web_client(connected) as client:
        recorded["routes"] = {route: client.get(route).json() for route in probes.JSON_ROUTES}
        recorded["route parameters"] = probes.route_parameters(client)
        recorded["metrics"] = probes.metrics(client)
    with open_installation(Settings.load(simulated), lambda: NOW) as installation:
        snapshot = installation.observe()
        forecasts = load_models(installation).forecast(installation, snapshot)
        recorded["forecasts"] = {
            "run times": {job.id: forecasts.run_times[job.id].quantile(0.5) for job in snapshot.waiting},
            "demand": forecasts.demand["chat"].quantile(0.9)[:4].tolist(),
        }
    output("report", "--config", simulated, "--out", out / "report")
    configure("connected", CONNECTED | {"pools": [{"name": "a100", "price": 9.0}]})
    output("report", "--config", connected, "--month", "2025-02", "--out", out / "closed month")
    recorded["bill"] = json.loads((out / "closed month" / "bill.json").read_text())["rows"]
    output("replay", case, "--out", out / "replay")
    write_sweep(load_case(case), out / "size")
    recorded["files"] = {folder.name: probes.files_in(folder) for folder in sorted(out.iterdir())}
    path = RELEASE / "recorded.json"
    path.write_text(json.dumps(recorded, indent=1) + "\n")
    return path.read_bytes()


def require_neutral(content):
    places = [Path(sys.prefix).parent, RELEASE.parents[2], Path.home()]
    for private in (*map(str, places), socket.gethostname(), getpass.getuser()):
        assert not re.search(rf"(?<!\w){re.escape(private)}(?!\w)".encode(), content), f"holds {private!r}"


if __name__ == "__main__":
    WRITTEN_IN.mkdir()
    try:
        os.chdir(WRITTEN_IN)  # MLflow records the working folder.
        tempfile.tempdir = tempfile.mkdtemp(dir=WRITTEN_IN)
        write_simulated()
        write_connected()
        require_neutral(write_archive() + record())
    finally:
        shutil.rmtree(WRITTEN_IN)
