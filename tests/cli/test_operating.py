"""The commands that run an installation. Those that need a running `up` are tested with the flows."""

import json
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gpuplan.config.settings import Settings
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from gpuplan.storage.state_folder import last_beat
from tests.harness import environment, eventually, gpuplan, up, write_config

EXAMPLE = Path(__file__).parents[2] / "configs" / "example.yaml"
REPLAN_WITH_A_BROKEN_SOLVE = """
from gpuplan.cli.app import main
from gpuplan.scheduler import cycle
cycle.propose = lambda *_: 1 / 0
main()
"""
REPLANS_UNDER_LASTING_DRIFT = """
from pathlib import Path
from gpuplan.cli.options import load_settings, warn
from gpuplan.controller.supervision.servers import connect
with connect(load_settings(Path("gpuplan.yaml")).state_dir) as wait_for_server:
    from gpuplan.training import drift, learners
    promised, observed = learners.BacktestScore(0.3, 0.9, 200), learners.BacktestScore(1.4, 0.2, 100)
    drift.check_drift = lambda *_: [drift.Drift("run-time", learners.RUN_TIME_WORDING, promised, observed)]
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
        return Journal(engine).state("apply").context.snapshot.time


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    return folder, gpuplan(folder, "demo")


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
        result = gpuplan(tmp_path, "up")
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
        "triage",
        "triage-worsened",
        "waste-notebooks",
        "waste-startup",
        "waste-memory",
    } <= shown


def test_explain_describes_a_job_that_status_lists(demo):
    folder = demo[0] / "gpuplan-demo"
    job = json.loads(gpuplan(folder, "status", "--json").stdout)["jobs"][0]["id"]
    result = gpuplan(folder, "explain", job)
    assert (result.returncode, result.stderr) == (0, "")
    assert job in result.stdout


def test_a_replan_commits_even_when_the_solve_fails(demo):
    folder = demo[0] / "gpuplan-demo"
    before = last_commit(folder)
    command = [sys.executable, "-c", REPLAN_WITH_A_BROKEN_SOLVE, "replan"]
    result = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: The solve failed (ZeroDivisionError")
    assert last_commit(folder) > before


def test_drift_is_logged_and_starts_one_retrain(demo):
    folder = demo[0] / "gpuplan-demo"
    (folder / "state" / "last-retrain").unlink()
    command = [sys.executable, "-c", REPLANS_UNDER_LASTING_DRIFT]
    result = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Committed a step") == result.stderr.count("forecasts have drifted") == 2
    assert "Retrained because of the drift. gpuplan-run-time-synthetic version 2" in result.stderr
    assert result.stderr.endswith("No retrain was started: the last began under 6 h ago.\n")
    logged = "SELECT value FROM metrics WHERE key = 'drift.run-time.found'"
    assert rows(folder / "state" / "mlflow" / "mlflow.db", logged) == [(1,), (1,)]


def test_a_rollback_says_what_it_did_and_how_to_undo_it(demo):
    result = gpuplan(demo[0] / "gpuplan-demo", "rollback", "demand")
    assert (result.returncode, result.stderr) == (0, "")
    assert "gpuplan-demand-synthetic went from version 1 to the priors" in result.stdout
    assert result.stdout.endswith("gpuplan rollback demand --to 1\n")


def test_a_retrain_says_what_became_of_each_forecaster(demo):
    result = gpuplan(demo[0] / "gpuplan-demo", "retrain")
    assert result.returncode == 0, result.stderr
    assert all(name in result.stdout for name in ("gpuplan-run-time-synthetic", "gpuplan-demand-synthetic"))


def test_a_replan_commits_even_when_mlflow_is_down(demo):
    folder = demo[0] / "gpuplan-demo"
    before = last_commit(folder)
    (folder / "state" / "mlflow" / "mlflow.db").write_text("damaged " * 1000)
    result = gpuplan(folder, "replan")
    assert result.returncode == 0
    assert "The priors forecast in place of" in result.stderr
    assert "committed, but not logged to MLflow" in result.stderr
    assert "committed, but drift was not checked" in result.stderr
    assert "Traceback" not in result.stderr
    assert last_commit(folder) > before
