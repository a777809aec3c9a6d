"""A Prefect and an MLflow server that gpuplan did not start."""

import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller.supervision.servers import free_port, mlflow_server, prefect_server
from gpuplan.training.registry import Registry, prune_retrains
from gpuplan.training.tracking import open_mlflow
from tests.harness import call, environment, eventually, gpuplan, up, write_config
from tests.training.test_pruning import logged

FLOWS = Path(__file__).parents[2] / "flows"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    home, ports = tmp_path_factory.mktemp("servers"), (free_port(), free_port())
    with (
        patch.dict("os.environ"),
        prefect_server(home, ports[0], for_up=False) as prefect,
        mlflow_server(home, ports[1], f"sqlite:///{home / 'mlflow.db'}") as mlflow,
    ):
        prefect.wait_until_ready()
        mlflow.wait_until_ready()
        sections = {"prefect": {"url": prefect.url}, "mlflow": {"url": mlflow.url}}
        yield SimpleNamespace(home=home, port=ports[0], url=prefect.url, sections=sections)


def flow_runs(own, **wanted):
    return call(own.port, "/api/flow_runs/filter", {"flow_runs": wanted}).json()


def old_replan(own, config):
    flow = call(own.port, "/api/flows/", {"name": "replan"}).json()
    due = (datetime.now(UTC) - timedelta(days=15)).isoformat()
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}}
    run = {"flow_id": flow["id"], "parameters": {"config": str(config)}, "state": state}
    return call(own.port, "/api/flow_runs/", run).json()["id"]


def test_pruning_deletes_files_on_the_server_but_not_another_experiments(own, tmp_path):
    write_config(tmp_path, **own.sections)
    settings = Settings.load(tmp_path / "gpuplan.yaml")
    with open_mlflow(settings) as client:
        theirs = client.create_run(client.create_experiment("retrain")).info.run_id
        client.log_text(theirs, "theirs", "note.txt")
        registry = Registry(client, "gpuplan-demand")
        for _ in "12":
            registry.register(logged(client, "retrain", registry.name), 0, 1, {})
        assert prune_retrains(settings, (datetime.now(UTC) + timedelta(days=31)).timestamp()) == 1
        assert registry.versions() == ["2"]
    assert sorted(file.read_text() for file in own.home.rglob("note.txt")) == ["retrain", "theirs"]


def test_up_starts_neither_server_and_prunes_only_its_own_flow_runs(own, tmp_path):
    write_config(tmp_path, services=[], **own.sections)
    ours, theirs = old_replan(own, tmp_path / "gpuplan.yaml"), old_replan(own, tmp_path / "other.yaml")
    with up(tmp_path) as process:
        eventually(lambda: len(flow_runs(own, state={"type": {"any_": ["COMPLETED", "FAILED"]}})) >= 2)
        commands = [child.cmdline() for child in psutil.Process(process.pid).children()]
    modules = {command[4] for command in commands if not command[3].endswith(".log_writer")}
    assert modules == {"gpuplan.controller.loop", "gpuplan.web", "gpuplan.flows.schedules"}
    assert f"Prefect    {own.url}\n" in process.banner
    assert not flow_runs(own, state={"type": {"any_": ["FAILED"]}})
    assert [run["id"] for run in flow_runs(own, id={"any_": [ours, theirs]})] == [theirs]
    assert not (tmp_path / ".gpuplan" / "mlflow").exists()
    with open_mlflow(Settings.load(tmp_path / "gpuplan.yaml")) as client:
        assert (
            Registry(client, "gpuplan-run-time-synthetic").load("1", lambda files: any(files.iterdir())).model
        )


def test_a_worker_runs_what_prefect_deploy_deployed(own, tmp_path):
    write_config(tmp_path, services=[], **own.sections)
    variables = environment(
        PREFECT_API_URL=f"{own.url}/api",
        PREFECT_HOME=str(tmp_path / "home"),
        DO_NOT_TRACK="true",
        GPUPLAN_CONFIG=str(tmp_path / "gpuplan.yaml"),
    )
    folder = shutil.copytree(FLOWS, tmp_path / "flows")

    def prefect(*arguments):
        command = [sys.executable, "-m", "prefect", "--no-prompt", *arguments]
        subprocess.run(command, cwd=folder, env=variables, check=True)

    prefect("work-pool", "create", "gpuplan", "--type", "process")
    prefect("deploy", "--all")
    replan, retrain = (call(own.port, f"/api/deployments/name/{n}/{n}").json() for n in ("replan", "retrain"))
    assert replan["parameters"] == retrain["parameters"] == {"config": variables["GPUPLAN_CONFIG"]}
    run = call(own.port, f"/api/deployments/{replan['id']}/create_flow_run", {}).json()
    prefect("worker", "start", "--pool", "gpuplan", "--run-once")
    assert call(own.port, f"/api/flow_runs/{run['id']}").json()["state_type"] == "COMPLETED"


def test_a_replan_names_a_prefect_server_that_is_down(own, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    write_config(tmp_path, prefect={"url": url})
    result = gpuplan(tmp_path, "replan")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: Prefect at {url}/api failed")
