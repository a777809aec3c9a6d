"""A Prefect and an MLflow server that gpuplan did not start."""

# ruff: noqa: F811

import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil

from gpuplan.config.settings import Settings
from gpuplan.controller.supervision.servers import free_port
from gpuplan.training.registry import Registry, prune_retrains
from gpuplan.training.tracking import experiment_runs, open_mlflow
from tests.harness import call, environment, eventually, forked, gpuplan, up, write_config
from tests.live.servers_rig import own  # noqa: F401
from tests.training.test_pruning import logged

FLOWS = Path(__file__).parents[2] / "flows"


def flow_runs(own, **wanted):
    return call(own.port, "/api/flow_runs/filter", {"flow_runs": wanted}).json()


def old_replan(own, config, tags=()):
    flow = call(own.port, "/api/flows/", {"name": "replan"}).json()
    due = (datetime.now(UTC) - timedelta(days=15)).isoformat()
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": due}}
    run = {"flow_id": flow["id"], "parameters": {"config": str(config)}, "state": state, "tags": tags}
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


def deploy(own, flow, name, tag, **more):
    """A deployment with an active schedule."""
    given = {
        "name": name,
        "flow_id": call(own.port, "/api/flows/", {"name": flow}).json()["id"],
        "tags": [tag],
    }
    return call(
        own.port, "/api/deployments/", given | {"schedules": [{"schedule": {"cron": "0 0 1 1 *"}}]} | more
    )


def test_named_installations_share_nothing_and_a_change_of_name_is_reported(own, tmp_path):
    def configure(name):
        # Steps are long, since a scheduled replan waits for one that is about to begin.
        small = {"services": [], "nodes": [{"name": "node", "gpus": 8}], "step_minutes": 240}
        write_config(tmp_path, name=name, **small, **own.sections)

    # On their own machines, all of these have their configurations at the same path.
    config, tags = tmp_path / "gpuplan.yaml", ["installation:gpuplan-blue", "installation:gpuplan-blue-2"]
    ours, *theirs = [*(old_replan(own, config, [tag]) for tag in tags), old_replan(own, config)]
    configure("blue")
    with up(tmp_path):
        done = {"tags": {"all_": tags[:1]}, "state": {"type": {"any_": ["COMPLETED"]}}}
        eventually(lambda: len(flow_runs(own, **done)) >= 2)
    for flow in ("replan", "retrain"):
        assert call(own.port, f"/api/deployments/name/{flow}/gpuplan-blue").json()["tags"] == tags[:1]
    assert {run["id"] for run in flow_runs(own, id={"any_": [ours, *theirs]})} == set(theirs)

    deploy(own, "retrain", "nightly", tags[0])
    configure("green")
    result = forked(tmp_path, "replan")
    assert "run time priors" in result.stdout
    for said in (result.stderr, forked(tmp_path, "doctor").stdout):
        assert "was named blue" in said and "prefect deployment delete retrain/nightly" in said
    assert len(flow_runs(own, tags={"all_": ["installation:gpuplan-green"]})) == 1
    with open_mlflow(Settings.load(config)) as client:
        assert Registry(client, "gpuplan-blue-run-time-synthetic").versions() == ["1"]
        assert len(list(experiment_runs(client, "gpuplan-green-replan"))) == 1


def test_up_can_leave_the_schedules_to_the_users_deployments(own, tmp_path):
    def configure(schedules):
        prefect = {"url": own.url, "schedules": schedules}
        write_config(tmp_path, name="own", services=[], **own.sections | {"prefect": prefect})

    deploy(own, "replan", "mine", "installation:gpuplan-own")
    configure(schedules=True)
    assert "replan/mine has a schedule, and `gpuplan up` adds a second" in forked(tmp_path, "doctor").stdout

    configure(schedules=False)
    result = forked(tmp_path, "doctor")
    assert (result.returncode, "must use this very state folder" in result.stdout) == (1, True)
    with up(tmp_path) as process:
        assert "No deployment of retrain with the tag installation:gpuplan-own" in process.stderr.readline()
        commands = [child.cmdline() for child in psutil.Process(process.pid).children()]
    modules = {command[4] for command in commands if not command[3].endswith(".log_writer")}
    assert (modules, "left to your own" in process.banner) == (
        {"gpuplan.controller.loop", "gpuplan.web"},
        True,
    )
    assert "gpuplan-own" not in [
        each["name"] for each in call(own.port, "/api/deployments/filter", {}).json()
    ]


def test_doctor_warns_of_artifacts_that_stay_on_each_clients_disk(own, tmp_path):
    write_config(tmp_path, name="local", mlflow=own.sections["mlflow"])
    with open_mlflow(Settings.load(tmp_path / "gpuplan.yaml")) as client:
        client.create_experiment("gpuplan-local-retrain", str(tmp_path / "artifacts"))
        client.create_experiment("gpuplan-served-retrain")
    assert "on each client's own disk" in forked(tmp_path, "doctor").stdout
    write_config(tmp_path, name="served", mlflow=own.sections["mlflow"])
    assert "on each client's own disk" not in forked(tmp_path, "doctor").stdout


def test_a_replan_names_a_prefect_server_that_is_down(own, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    write_config(tmp_path, prefect={"url": url})
    result = gpuplan(tmp_path, "replan")
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: Prefect at {url}/api failed")
