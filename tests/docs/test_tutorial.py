"""The tutorial and the guide to retraining, followed as a reader would, with real servers."""

import re
import shlex

from gpuplan.controller.supervision.servers import free_port
from tests.docs.pages import TUTORIAL, blocks, commands, set_up_tutorial
from tests.harness import call, eventually, forked, up

RETRAINING = "docs/guides/retrain.md"


def run(folder, lines):
    printed = []
    for line in lines:
        done = forked(folder, *shlex.split(line))
        assert done.returncode == 0, f"gpuplan {line}\n{done.stderr}"
        printed += done.stdout.split()
    return " ".join(printed)


def test_the_tutorial_leads_to_schedules_in_prefect_and_a_run_in_mlflow(tmp_path):
    set_up_tutorial(tmp_path)
    ports = {server: free_port() for server in ("web", "prefect", "mlflow")}
    with (tmp_path / "gpuplan.yaml").open("a") as config:
        config.writelines(f"{server}: {{port: {port}}}\n" for server, port in ports.items())
    lines = commands(TUTORIAL)
    printed = run(tmp_path, lines[: lines.index("up")])
    for shown in (*blocks(TUTORIAL, "text"), *blocks(RETRAINING, "text")):
        assert " ".join(shown.split()) in printed
    retrain, *rollbacks = commands(RETRAINING)
    assert retrain in lines
    run(tmp_path, rollbacks)

    def both_flows_are_scheduled():
        found = call(ports["prefect"], "/api/deployments/filter", {}).json()
        return sum(bool(deployment["schedules"]) for deployment in found) == 2

    with up(tmp_path):
        # Opening a store while a run's page loads would break MLflow's server.
        eventually(lambda: "registered-models/search" in (tmp_path / ".gpuplan/logs/mlflow.log").read_text())
        eventually(both_flows_are_scheduled)
        port, run_id = re.search(r"Its run in MLflow: http://127.0.0.1:(\d+)\S+/runs/(\w+)", printed).groups()
        logged = call(port, f"/api/2.0/mlflow/runs/get?run_id={run_id}").json()["run"]["info"]
        assert (logged["run_name"], logged["status"]) == ("gpuplan-run-time", "FINISHED")
        eventually(lambda: "chat" in call(ports["web"], "/").text)
        assert "chat" in run(tmp_path, lines[lines.index("up") + 1 :])
