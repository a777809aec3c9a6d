"""One real `gpuplan up` serves these tests, in any order. Each leaves it as it found it."""

import json
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import urlencode

import httpx
import psutil
import pytest
import yaml

from tests.harness import PATIENCE_SECONDS, alive, call, eventually, forked, up, write_config
from tests.training.cool_down import end_cool_down


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """An `up` that has finished its first retrain. Ctrl-C ends it, and so is tested after all the rest."""
    folder = tmp_path_factory.mktemp("up")
    prefect, mlflow, web = write_config(folder, schedule={"replan_minutes": 0.1})
    with up(folder) as process:
        stack = SimpleNamespace(folder=folder, process=process, prefect=prefect, mlflow=mlflow, web=web)
        eventually(lambda: flow_runs(stack, "retrain"))
        stop_replans(stack)
        eventually(lambda: completed_flow_runs(stack, "retrain"))
        yield stack
        assert_ctrl_c_stops_everything(process)


@pytest.fixture(scope="module")
def retrain_for_drift(stack):
    """Let one scheduled replan run and find drift. This is the flow run that it asked for."""
    version = {"name": "gpuplan-run-time-synthetic", "version": "1"}

    def set_tags(tags):
        for tag in tags:
            call(stack.mlflow, "/api/2.0/mlflow/model-versions/set-tag", version | tag)

    stored = call(stack.mlflow, f"/api/2.0/mlflow/model-versions/get?{urlencode(version)}").json()
    # A promise that no forecaster could have kept over the last three days.
    perfect = {"error": 0.001, "p90_coverage": 0.9, "evidence": 1000}
    tags = {"readings": json.dumps({"candidate": perfect}), "trained_until": str(time.time() - 3 * 86400)}
    set_tags({"key": key, "value": value} for key, value in tags.items())
    end_cool_down(stack.folder)

    start_replans(stack)
    eventually(lambda: due_replans(stack))
    switch_schedule(stack, active=False)
    [run] = eventually(lambda: flow_runs(stack, "retrain", {"tags": {"all_": ["drift"]}}))
    # The other tests expect the first champion, so that retrain must not get to replace it.
    set_tags(stored["model_version"]["tags"])
    call(stack.prefect, f"/api/flow_runs/{run['id']}", method="DELETE")
    stop_replans(stack)
    return run


def assert_ctrl_c_stops_everything(process):
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=PATIENCE_SECONDS) == ("Stopping...\nStopped.\n", "")
    assert process.returncode == 0
    assert len(family) >= 5
    eventually(lambda: not alive(family))


def start_replans(stack):
    """The schedule is on only while a test waits for it, since its replans would keep a core busy."""
    deployment = switch_schedule(stack, active=True)
    call(stack.prefect, f"{deployment}/schedule", {})  # Or else Prefect's scheduler may take a minute.


def stop_replans(stack):
    """Switch the schedule off, and wait for the end of the replans that were already due."""

    def all_have_ended():
        switch_schedule(stack, active=False)  # Each time, since the scheduler may just have added runs.
        return not due_replans(stack)

    eventually(all_have_ended)


def switch_schedule(stack, *, active):
    deployment = call(stack.prefect, "/api/deployments/name/replan/gpuplan").json()
    path, [schedule] = f"/api/deployments/{deployment['id']}", deployment["schedules"]
    call(stack.prefect, f"{path}/schedules/{schedule['id']}", {"active": active}, method="PATCH")
    return path


def due_replans(stack):
    unfinished = {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}
    with suppress(httpx.TransportError):
        due = {"before_": datetime.now(UTC).isoformat()}
        return flow_runs(stack, "replan", {"state": unfinished, "expected_start_time": due})


def completed_flow_runs(stack, flow):
    return flow_runs(stack, flow, {"state": {"type": {"any_": ["COMPLETED"]}}})


def flow_runs(stack, flow, conditions=None):
    wanted = {"flows": {"name": {"any_": [flow]}}, "flow_runs": conditions}
    return call(stack.prefect, "/api/flow_runs/filter", wanted).json()


def mlflow_runs(stack, experiment):
    found = call(
        stack.mlflow, f"/api/2.0/mlflow/experiments/get-by-name?experiment_name=gpuplan-{experiment}"
    ).json()
    wanted = {"experiment_ids": [found["experiment"]["experiment_id"]], "filter": "status = 'FINISHED'"}
    return call(stack.mlflow, "/api/2.0/mlflow/runs/search", wanted).json().get("runs", [])


def child(stack, word):
    """Of `up`, with that word in its command."""
    return next((c for c in alive(psutil.Process(stack.process.pid).children()) if word in c.cmdline()), None)


def test_the_printed_addresses_serve_a_page_on_loopback_only(stack):
    assert "Cluster    the simulated cluster\nMode       apply\n" in stack.process.banner
    assert f"Dashboard  http://127.0.0.1:{stack.web}\n" in stack.process.banner
    experiments = "/#/experiments?workflowType=machine_learning"
    for port, page in ((stack.web, ""), (stack.prefect, ""), (stack.mlflow, experiments)):
        assert f"http://127.0.0.1:{port}{page}\n" in stack.process.banner
        assert "<html" in call(port, "/").text
    sockets = []
    for process in psutil.Process(stack.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # Flow runs come and go.
            sockets += [s for s in process.net_connections() if s.status == psutil.CONN_LISTEN]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.usefixtures("retrain_for_drift")
def test_scheduled_replans_appear_in_prefect_and_in_mlflow(stack):
    assert any(run["auto_scheduled"] for run in completed_flow_runs(stack, "replan"))
    in_prefect = len(completed_flow_runs(stack, "replan"))
    runs = mlflow_runs(stack, "replan")
    assert len(runs) >= in_prefect
    assert "objective" in {metric["key"] for metric in runs[0]["data"]["metrics"]}
    chart = call(stack.mlflow, f"/get-artifact?path=grid.svg&run_uuid={runs[0]['info']['run_id']}")
    assert chart.content.startswith(b"<svg ")


def test_a_replan_by_hand_uses_the_running_server_and_the_first_retrain(stack):
    result = forked(stack.folder, "replan")
    assert result.returncode == 0, result.stderr
    assert "gpuplan-run-time-synthetic/1" in result.stdout
    [run] = [run for run in completed_flow_runs(stack, "replan") if not run["deployment_id"]]
    logs = call(stack.prefect, "/api/logs/filter", {"logs": {"flow_run_id": {"any_": [run["id"]]}}}).json()
    assert result.stdout.strip() in [log["message"] for log in logs]
    logged = {param["value"] for run in mlflow_runs(stack, "replan") for param in run["data"]["params"]}
    assert "gpuplan-run-time-synthetic/1" in logged


def test_drift_makes_a_scheduled_replan_start_the_retrain_deployment(stack, retrain_for_drift):
    assert retrain_for_drift["deployment_id"] == completed_flow_runs(stack, "retrain")[0]["deployment_id"]


def test_a_second_up_is_refused(stack):
    result = forked(stack.folder, "up")
    assert result.returncode == 1
    assert f"already runs for {stack.folder / '.gpuplan'}" in result.stderr


def test_the_flows_yield_the_cpu_to_the_loop(stack):
    assert child(stack, "gpuplan.flows.schedules").nice() > child(stack, "gpuplan.controller.loop").nice()


def test_a_run_that_was_scheduled_for_another_installation_is_dropped(stack):
    """A copied state folder has such runs."""
    deployment = call(stack.prefect, "/api/deployments/name/retrain/gpuplan").json()
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
    body = {"parameters": {"config": "/elsewhere/gpuplan.yaml"}, "tags": ["copied"], "state": later}
    call(stack.prefect, f"/api/deployments/{deployment['id']}/create_flow_run", body)
    copied = {"tags": {"all_": ["copied"]}}
    assert flow_runs(stack, "retrain", copied)
    child(stack, "gpuplan.flows.schedules").kill()
    assert "The flow runner was killed by signal 9" in stack.process.stderr.readline()
    eventually(lambda: not flow_runs(stack, "retrain", copied))
    stop_replans(stack)


def test_the_api_comes_back_on_the_port_that_up_began_with(stack):
    config = stack.folder / "gpuplan.yaml"
    good = config.read_text()
    config.write_text(yaml.safe_dump(yaml.safe_load(good) | {"web": {"port": 1}}))
    try:
        child(stack, "gpuplan.web").kill()
        assert "The API was killed by signal 9" in stack.process.stderr.readline()

        def answers():
            with suppress(httpx.TransportError):
                return call(stack.web, "/static/refresh.js")

        eventually(answers)
    finally:
        config.write_text(good)


def test_a_suspended_loop_is_replaced_and_works_from_the_last_good_configuration(stack):
    config, heartbeat = stack.folder / "gpuplan.yaml", stack.folder / ".gpuplan" / "planner.heartbeat"
    good, loop = config.read_text(), child(stack, "gpuplan.controller.loop")
    config.write_text("nodes: [")
    try:
        loop.suspend()
        assert f"The event loop hangs: process {loop.pid} is suspended" in stack.process.stderr.readline()
        last = heartbeat.stat().st_mtime
        eventually(lambda: heartbeat.stat().st_mtime > last)
        assert not alive([loop])
    finally:
        config.write_text(good)


def test_the_schedules_resume_after_prefect_dies_and_the_loop_never_stops(stack):
    loop = child(stack, "gpuplan.controller.loop")
    start_replans(stack)
    child(stack, "prefect").kill()
    killed = datetime.now(UTC)
    assert "The Prefect server was killed by signal 9" in stack.process.stderr.readline()

    eventually(lambda: due_replans(stack))
    stop_replans(stack)
    assert any(
        datetime.fromisoformat(run["start_time"]) > killed for run in completed_flow_runs(stack, "replan")
    )
    assert alive([loop])
