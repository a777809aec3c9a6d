"""The commands that run an installation. Those that need a running `up` are in test_up.py."""

import json
import os
import re
import shutil
import socket
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.supervision.servers import free_port, prefect_server
from gpuplan.environment import NO_TELEMETRY
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from gpuplan.storage.state_folder import last_beat
from tests.harness import environment, eventually, forked, gpuplan, up, write_config
from tests.training.cool_down import end_cool_down

EXAMPLE = Path(__file__).parents[2] / "configs" / "example.yaml"
REPLAN_WITH_A_BROKEN_SOLVE = """
from gpuplan.cli.app import main
from gpuplan.scheduler import cycle
cycle.propose = lambda *_: 1 / 0
main()
"""
REPLAN_WITH_BROKEN_SAVINGS = """
from gpuplan.cli.app import main
from gpuplan.controller import savings
savings.read_savings = lambda *_: 1 / 0
main()
"""
REPLAN_AS_SCHEDULED = """
from pathlib import Path
from gpuplan.cli.options import load_last_good
from gpuplan.controller.supervision.servers import connect
_, settings = load_last_good(Path("gpuplan.yaml"))
with connect(settings.state_dir, settings.prefect.url):
    from gpuplan.flows.replan import replan
    print(replan("gpuplan.yaml").warnings)
"""
# The step begins once the flow waits for it, and the event loop gets there first.
SCHEDULED_REPLAN = """
from gpuplan.scheduler import preemption
preemption._Preemption._pays = lambda *_: False  # This leaves the stop to the MILP.
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from gpuplan import installation
from gpuplan.cli.options import load_settings
from gpuplan.controller.supervision.servers import connect
from tests.installations import Clock
from tests.scheduler.builders import NOW, Scene
from tests.web import builders
settings, clock = load_settings(Path("gpuplan.yaml")), Clock(NOW - 80)
scene = Scene(settings).runs("long", {"node-0": 8}, hours=60, age=3, checkpointable=True)
scene.waits("short", 8, hours=0.5, priority=10, waited=1)
shown = builders.Scene(settings.cluster_nodes(), scene.waiting, scene.running)
installation.PersistentCluster = lambda _: shown
with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
    from gpuplan.controller.writer import react
    from gpuplan.flows import replan as flows
    def sleep(seconds):
        clock.now += seconds
        with flows.open_installation(settings) as loops_own:
            actions = react(loops_own, flows.Models(), lambda _: "step").actions
        print("The loop took", len(actions), "actions.")
        stopped = shown.running.pop()
        scene.runs("short", stopped.nodes, hours=0.5)
        shown.waiting[:] = [stopped.job]
    flows.Models.forecast = lambda *_: scene.inputs()[2]
    flows.open_installation = partial(installation.open_installation, clock=clock)
    flows.deployment, flows.time = SimpleNamespace(id="scheduled"), SimpleNamespace(sleep=sleep)
    wait_for_server()
    print(flows.replan("gpuplan.yaml").summary())
"""
REPLANS_UNDER_LASTING_DRIFT = """
from pathlib import Path
from gpuplan.cli.options import load_settings, warn
from gpuplan.controller.supervision.servers import connect
settings = load_settings(Path("gpuplan.yaml"))
with connect(settings.state_dir, settings.prefect.url) as wait_for_server:
    from gpuplan.training import drift, learners
    promised, observed = learners.BacktestScore(0.3, 0.9, 200), learners.BacktestScore(1.4, 0.2, 100)
    drift.check_drift = lambda *_: [drift.Drift("run-time", learners.RUN_TIME_FORMAT, promised, observed)]
    from gpuplan.flows.replan import replan
    wait_for_server()
    for done in (replan("gpuplan.yaml"), replan("gpuplan.yaml")):
        print(done.summary())
        warn(done.warnings)
"""


def rows(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(query).fetchall()


def last_commit(folder):
    with open_database(Settings.load(folder / "gpuplan.yaml")) as engine:
        return Journal(engine).last_cycle("apply").context.snapshot.time


def last_artifact(folder, name):
    found = (folder / "state" / "mlflow" / "artifacts" / "replan").rglob(name)
    return json.loads(max(found, key=lambda path: path.stat().st_mtime).read_text())


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A folder in which the demo has run from nothing, and what it printed. No test may change it."""
    folder = tmp_path_factory.mktemp("home")
    return folder, gpuplan(folder, "demo")


@pytest.fixture(scope="module")
def prefect_url(demo, tmp_path_factory):
    """One server for the flows of all these tests. It starts on the demo's database, which is migrated."""
    state_dir = tmp_path_factory.mktemp("server")
    shutil.copytree(demo[0] / "gpuplan-demo" / "state" / "prefect", state_dir / "prefect")
    with ExitStack() as started:
        with patch.dict(os.environ, environment(**NO_TELEMETRY), clear=True):
            server = started.enter_context(prefect_server(state_dir, free_port(), for_up=False))
        server.wait_until_ready()
        yield server.url


@pytest.fixture
def folder(demo, prefect_url, tmp_path):
    """A copy of the demo's installation, on the shared Prefect server and with a shorter solve."""
    original = demo[0] / "gpuplan-demo"
    shutil.copytree(original / "state", tmp_path / "state")
    config = yaml.safe_load((original / "gpuplan.yaml").read_text())
    config |= {"prefect": {"url": prefect_url}, "planning": {"time_limit_seconds": 1}}
    (tmp_path / "gpuplan.yaml").write_text(yaml.safe_dump(config))
    return tmp_path


@pytest.mark.parametrize("command", [["report"], ["retrain"], ["rollback", "demand"], ["replan"], ["up"]])
def test_without_a_configuration_the_error_shows_one_that_works(tmp_path, command):
    result = gpuplan(tmp_path, *command)
    assert result.returncode == 1
    assert "--config" in result.stderr
    (tmp_path / "gpuplan.yaml").write_text(result.stderr.split("\n\n")[1])
    assert Settings.load(tmp_path / "gpuplan.yaml").replan_seconds == 30 * 60


def test_the_example_configuration_states_the_defaults():
    example, defaults = Settings.load(EXAMPLE), Settings(nodes=[{"name": "node", "gpus": 8}])
    sections = {"step_minutes", "planning", "prefect", "mlflow", "simulation"}
    assert example.model_dump(include=sections) == defaults.model_dump(include=sections)


def test_up_names_a_port_that_is_taken(tmp_path):
    *_, port = write_config(tmp_path)
    with socket.create_server(("127.0.0.1", port)):
        result = forked(tmp_path, "up")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: Port {port} is not free")
    assert "web.port" in result.stderr


def test_up_plans_while_neither_prefect_nor_mlflow_can_start(tmp_path):
    prefect, mlflow, _ = write_config(tmp_path)
    with (
        socket.create_server(("127.0.0.1", prefect)),
        socket.create_server(("127.0.0.1", mlflow)),
        up(tmp_path) as process,
    ):
        assert eventually(lambda: last_beat(tmp_path / ".gpuplan", "planner"))
        process.terminate()
        _, warnings = process.communicate()
    assert process.returncode == 0
    assert f"Starting the Prefect server again in 1 s. Port {prefect} is not free" in warnings
    assert f"Starting the MLflow server again in 1 s. Port {mlflow} is not free" in warnings


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "grid.svg").write_text("mine")
    result = gpuplan(tmp_path, "demo", "--dir", ".")
    assert (result.returncode, "--dir" in result.stderr) == (1, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("grid.svg", "mine")]


def test_the_demo_runs_the_whole_loop_without_a_warning(demo):
    folder, result = demo
    assert (result.returncode, result.stderr) == (0, "")
    assert "warning" not in result.stdout.lower()
    assert all(part in result.stdout for part in ("FIFO", "gpuplan-run-time-synthetic", "Committed a step"))
    assert [path.name for path in folder.iterdir()] == ["gpuplan-demo"]
    assert (folder / "gpuplan-demo" / "grid.svg").read_bytes().startswith(b"<svg ")
    state = folder / "gpuplan-demo" / "state"
    kinds = rows(state / "gpuplan.db", "SELECT DISTINCT kind FROM jobs ORDER BY kind")
    assert kinds == [(None,), ("batch_inference",), ("quantization",), ("training",)]
    tasks = rows(state / "prefect" / "prefect.db", "SELECT state_type FROM task_run")
    assert tasks == [("COMPLETED",)] * 10
    shown = {path.stem for path in (folder / "gpuplan-demo" / "report").iterdir()}
    assert {
        "report",
        "savings-lending",
        "triage",
        "triage-worsened",
        "waste-notebooks",
        "waste-startup",
        "waste-memory",
    } <= shown


def test_the_demo_shows_a_committed_milp_decision_a_stopped_job_and_the_saving(demo):
    folder, result = demo
    said, replay = " ".join(result.stdout.split()), folder / "gpuplan-demo" / "replay"
    assert re.search(r"The MILP's plan was committed in [1-9]\d* of 48 steps", said)
    job, when = re.search(r"Job (\S+) was stopped at (\S+ \S+),", said).groups()
    held = pd.read_csv(replay / "allocations.csv").query("workload == @job")
    assert held["end"][:-1].str.startswith(when.replace(" ", "T")).any(), job
    policies = json.loads((replay / "summary.json").read_text())["policies"]
    more = policies["full"]["batch_gpu_hours"] - policies["first-fit"]["batch_gpu_hours"]
    assert f"jobs did {more:.0f} GPU-hours more work" in said


def test_explain_describes_a_job_that_status_lists(folder):
    job = json.loads(forked(folder, "status", "--json").stdout)["jobs"][0]["id"]
    result = forked(folder, "explain", job)
    assert (result.returncode, result.stderr) == (0, "")
    assert job in result.stdout


def test_a_replan_commits_even_when_the_solve_fails(folder):
    before = last_commit(folder)
    result = forked(folder, "replan", script=REPLAN_WITH_A_BROKEN_SOLVE)
    assert result.returncode == 0
    assert "Decided   by the " in result.stdout
    assert "Solve     no answer" in result.stdout
    assert last_commit(folder) > before
    logged = last_artifact(folder, "plan.json")["warnings"]
    shown = json.loads(forked(folder, "status", "--json").stdout)["warnings"]
    for told in (result.stderr, " ".join(logged), " ".join(shown)):
        assert "The MILP failed (ZeroDivisionError" in told


def test_a_replan_stores_the_savings_and_commits_even_when_they_fail(folder):
    before = last_commit(folder)
    with open_database(Settings.load(folder / "gpuplan.yaml")) as engine:
        assert Journal(engine).get("savings")["synthetic"]
    result = forked(folder, "replan", script=REPLAN_WITH_BROKEN_SAVINGS)
    assert (result.returncode, "savings will be refreshed later" in result.stderr) == (0, True)
    assert last_commit(folder) > before


def test_a_scheduled_replan_solves_ahead_and_tells_what_its_step_committed(folder, prefect_url):
    for name in ("gpuplan.db", "database.json", "planner.heartbeat"):  # A new installation.
        (folder / "state" / name).unlink()
    write_config(
        folder,
        state_dir="state",
        nodes=[{"name": "node", "gpus": 8}],
        services=[],
        prefect={"url": prefect_url},
    )
    result = forked(folder, script=SCHEDULED_REPLAN)
    assert result.returncode == 0, result.stderr
    assert (
        "The loop took 2 actions.\nCommitted a step on the simulated cluster at 2026-03-02T00:00:00Z"
        in result.stdout
    )
    assert "1 started" in result.stdout
    assert "by the MILP: 2 changes" in result.stdout

    decisions = last_artifact(folder, "decisions.json")
    assert "It stops job long." in decisions["changes"]
    assert [
        (each["action"], each["subject"], each["decided_by"], each["cause"]) for each in decisions["actions"]
    ] == [
        ("stop", "long", "milp", "step"),
        ("start", "short", "milp", "step"),
    ]
    newest = "WHERE run_uuid = (SELECT run_uuid FROM runs ORDER BY start_time DESC LIMIT 1)"
    parameters, metrics = (
        dict(rows(folder / "state" / "mlflow" / "mlflow.db", f"SELECT key, value FROM {table} {newest}"))
        for table in ("params", "metrics")
    )
    assert parameters["decided_by"] == "milp"
    assert [metrics[name] for name in ("milp_changes", "milp_starts", "milp_stops", "jobs_started")] == [
        2,
        1,
        1,
        1,
    ]
    assert 0 < metrics["gain"] == pytest.approx(metrics["heuristic_cost"] - metrics["committed_cost"])
    assert -metrics["committed_cost"] == metrics["objective"] <= metrics["bound"]
    with open_database(Settings.load(folder / "gpuplan.yaml")) as engine:
        on_the_dashboard = Journal(engine).last_cycle("apply").plan.to_dict()
    assert last_artifact(folder, "plan.json") | {"warnings": []} == on_the_dashboard


def test_drift_is_logged_and_starts_one_retrain(folder):
    end_cool_down(folder)
    result = forked(folder, script=REPLANS_UNDER_LASTING_DRIFT)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Committed a step") == result.stderr.count("forecasts have drifted") == 2
    assert "Retrained because of the drift. gpuplan-run-time-synthetic version 2" in result.stderr
    assert result.stderr.endswith("No retrain was started: the last began under 6 h ago.\n")
    logged = "SELECT value FROM metrics WHERE key = 'drift.run-time.found'"
    assert rows(folder / "state" / "mlflow" / "mlflow.db", logged) == [(1,), (1,)]


def test_a_rollback_says_what_it_did_and_how_to_undo_it(folder):
    result = forked(folder, "rollback", "run-time")
    assert (result.returncode, result.stderr) == (0, "")
    assert "gpuplan-run-time-synthetic went from version 1 to the priors" in result.stdout
    assert result.stdout.endswith("gpuplan rollback run-time --to 1\n")


def test_a_retrain_says_what_became_of_each_forecaster(folder):
    result = forked(folder, "retrain")
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("gpuplan-run-time-synthetic", "gpuplan-demand-synthetic"))


def test_a_replan_commits_even_when_mlflow_is_down(folder):
    before = last_commit(folder)
    (folder / "state" / "mlflow" / "mlflow.db").write_text("damaged " * 1000)
    result = forked(folder, "replan")
    assert result.returncode == 0
    assert "The priors forecast in place of" in result.stderr
    assert "committed, but not logged to MLflow" in result.stderr
    assert "committed, but drift was not checked" in result.stderr
    assert "Traceback" not in result.stderr
    assert last_commit(folder) > before


def test_a_flow_that_starts_on_a_broken_configuration_commits_and_says_so(folder):
    assert forked(folder, "status").returncode == 0
    before = last_commit(folder)
    good = (config := folder / "gpuplan.yaml").read_text()
    config.write_text("nodes: [")
    result = forked(folder, script=REPLAN_AS_SCHEDULED)
    assert "the last good one stays in force" in result.stdout, result.stderr
    config.write_text(good)
    assert last_commit(folder) > before
