"""A program written against release 0.1 keeps working: all that its manual promised."""

import json
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import yaml

import gpuplan
from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.reports.sizing import write_size_json
from gpuplan.simulation.case import load_case
from gpuplan.simulation.sizing import SizingTargets, run_trial, summarize, sweep_options, unmet_limits
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from tests.compatibility import probes
from tests.compatibility.probes import NOW, RELEASE, output, run
from tests.compatibility.recorded import RECORDED, assert_holds, assert_keeps_fields, stored_document, unpack

FLOWS = Path(__file__).parents[2] / "flows"
LOAD_FLOWS = """
import sys
from prefect.flows import load_flow_from_entrypoint
for flow in map(load_flow_from_entrypoint, sys.argv[1:]):
    print(flow.name, *flow.parameters.required)
"""


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    with probes.web_client(unpack(tmp_path_factory.mktemp("web")) / "connected" / "gpuplan.yaml") as client:
        yield client


def assert_keeps_files(folder, recorded):
    found = probes.files_in(folder)
    assert not recorded.keys() - found.keys()
    for name, fields in recorded.items():
        assert not set(fields) - set(found[name]), name


def test_every_command_keeps_its_arguments_and_flags_and_requires_no_more():
    commands = probes.command_line(app)
    expected = deepcopy(RECORDED["command line"])
    expected["estimate"]["--params"]["required"] = False  # --model-config may stand for it.
    assert_holds(commands, expected)
    for name, known in RECORDED["command line"].items():
        assert not [flag for flag, facts in commands[name].items() if facts["required"] and flag not in known]


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--version", 0),
        ("status --help", 0),
        ("status -h", 0),
        ("status --config missing.yaml", 1),
        ("plan missing.yaml", 1),
        ("status --no-such-option", 2),
    ],
)
def test_exit_statuses(line, status):
    result = run(*line.split())
    assert (result.status, bool(result.out), bool(result.err)) == (status, status == 0, status != 0)


def test_the_configuration_is_found_in_each_of_three_ways(connected, monkeypatch):
    config = connected / "gpuplan.yaml"
    assert run("status").status == 1
    assert run("status", "-c", config).status == 0
    with monkeypatch.context() as changed:
        changed.setenv("GPUPLAN_CONFIG", str(config))
        assert run("status").status == 0
    monkeypatch.chdir(connected)
    assert run("status").status == 0


def test_the_switch_commands_set_the_mode(simulated, monkeypatch):
    monkeypatch.chdir(simulated)
    for command, mode in [("pause", "paused"), ("release", "released"), ("resume", "apply")]:
        output(command)
        assert json.loads(output("status", "--json"))["mode"] == mode


@pytest.mark.parametrize("name", RECORDED["commands"])
def test_json_output_only_gains_fields(installations, name):
    assert_keeps_fields(probes.json_output(name, installations), RECORDED["commands"][name])


def test_a_plan_in_json_only_gains_fields():
    printed = output("plan", RELEASE / "problem.yaml", "--json", "--mode", "full", "--time-limit", "20")
    assert_keeps_fields(json.loads(printed), RECORDED["plan"])


def test_a_report_keeps_its_tables_and_their_columns(simulated, tmp_path):
    output("report", "--config", simulated / "gpuplan.yaml")
    assert_keeps_files(tmp_path / "gpuplan-report", RECORDED["files"]["report"])


def test_a_closed_month_keeps_its_bill_and_its_tables_when_the_price_changes(connected, tmp_path):
    config = connected / "gpuplan.yaml"
    config.write_text(config.read_text().replace("price: 1.5", "price: 9.0"))
    output("report", "--config", config, "--month", "2025-02", "--out", "february")
    assert_holds(json.loads((tmp_path / "february" / "bill.json").read_text())["rows"], RECORDED["bill"])
    assert_keeps_files(tmp_path / "february", RECORDED["files"]["closed month"])


def test_a_replay_keeps_its_files_and_their_fields(tmp_path):
    output("replay", RELEASE / "case")
    assert_keeps_files(tmp_path / "gpuplan-replay", RECORDED["files"]["replay"])


def test_a_sweep_keeps_its_fields(tmp_path):
    # The command does the same under a Prefect server, which takes far longer to start than this to run.
    case = load_case(RELEASE / "case")
    targets = SizingTargets(None, 8.0, unmet_limits(case.settings))
    trials = [run_trial(case, targets, option) for option in sweep_options(case.settings, ["1"], "99%")]
    write_size_json(summarize(case, targets, trials), tmp_path / "size.json")
    assert_keeps_files(tmp_path, {"size.json": RECORDED["files"]["size"]["size.json"]})


def test_a_kubernetes_job_is_read_by_its_label_and_its_annotation(connected):
    output("import", RELEASE / "kubernetes-job.json", "--config", connected / "gpuplan.yaml")
    with open_database(Settings.load(connected / "gpuplan.yaml")) as engine:
        job = History(engine, "real").jobs().set_index("id").loc["imaging/synthetic"]
    said = {"queue": "batch", "kind": "training", "priority": 2, "checkpointable": True, "gpu_memory_gb": 40}
    assert_holds(job.to_dict(), said | {"after": "imaging/prepare", "params_b": 7})
    assert job["deadline"].isoformat() == "2025-03-06T17:00:00+00:00"


@pytest.mark.parametrize("route", RECORDED["routes"])
def test_a_route_only_gains_fields(web, route):
    answer = web.get(route)
    assert answer.status_code == (503 if route == "/health" else 200)  # The stored planner is long silent.
    assert_keeps_fields(answer.json(), RECORDED["routes"][route])


@pytest.mark.parametrize("route", ["/api/v1/plan", "/api/v1/audit", "/api/v1/jobs"])
def test_a_route_shows_the_stored_values_as_the_release_did(web, route):
    assert_holds(web.get(route).json(), RECORDED["routes"][route])


def test_routes_keep_their_parameters_and_statuses(web):
    expected = deepcopy(RECORDED["route parameters"])
    expected["/api/v1/estimate"]["params"] = False  # No longer required: a shape may stand for it.
    assert_holds(probes.route_parameters(web), expected)
    assert web.get("/api/v1/estimate?method=awq").status_code == 422
    jobs = web.get("/api/v1/jobs?state=waiting&team=vision").json()["jobs"]
    entries = web.get("/api/v1/audit?subject=train&since=2025-03-03T00:00:00Z&limit=1").json()["entries"]
    assert ([job["id"] for job in jobs], [entry["subject"] for entry in entries]) == (
        ["imaging/later"],
        ["train"],
    )
    for route, status in {"/api/v1/jobs/unknown": 404, "/api/v1/audit?limit=0": 422}.items():
        answer = web.get(route)
        assert (answer.status_code, "detail" in answer.json()) == (status, True)


@pytest.mark.parametrize("address", ["/", "/queue"])
def test_the_dashboard_keeps_its_addresses_behind_the_token(web, address):
    page = web.get(address)
    assert (page.status_code, page.headers["content-type"].split(";")[0]) == (200, "text/html")
    assert web.get(address, headers={"authorization": "Bearer another"}).status_code == 401


def test_metrics_keep_their_names_and_labels(web):
    assert not set(RECORDED["metrics"]) - set(probes.metrics(web))
    assert "gpuplan_recurring_jobs_worsened 3.0" in web.get("/metrics").text


def test_the_event_loop_runs_as_a_module_and_goes_on_from_the_stored_state(simulated):
    def has_committed():
        return json.loads((simulated / "state" / "simulated-cluster.json").read_text())["state"]["now"] > NOW

    with probes.running("gpuplan.runtime.loop", simulated / "gpuplan.yaml") as process:
        probes.wait_for(has_committed, process)
    assert stored_document(simulated, "marks")["simulated"] > NOW
    status = json.loads(output("status", "--json", "--config", simulated / "gpuplan.yaml"))
    assert status["cycle"] > "2025-03-04"


def test_the_flows_load_from_every_entry_point_that_a_deployment_may_hold(tmp_path):
    # `up` stores module paths in Prefect, and users' copies of flows/*.py import the same names.
    modules = {"replan": "gpuplan.flows.replan.replan", "retrain": "gpuplan.flows.retrain.retrain"}
    assert RECORDED["deployments"] == modules
    files = [
        deployment["entrypoint"]
        for deployment in yaml.safe_load((FLOWS / "prefect.yaml").read_text())["deployments"]
    ]
    assert {"replan.py:replan", "retrain.py:retrain"} <= set(files)
    command = [sys.executable, "-c", LOAD_FLOWS, *modules.values(), "replan.py:replan", "retrain.py:retrain"]
    variables = probes.environment(PREFECT_HOME=str(tmp_path))
    loaded = subprocess.check_output(command, cwd=FLOWS, env=variables, text=True)
    assert loaded.splitlines() == ["replan config", "retrain config"] * 2


def test_the_python_names_and_their_attributes():
    problem = gpuplan.load_problem(path=str(RELEASE / "problem.yaml"))
    plan = gpuplan.plan(problem=problem, mode="fast", time_limit=5)
    assert (isinstance(problem, gpuplan.Problem), isinstance(plan, gpuplan.Plan)) == (True, True)
    assert (plan.mode, plan.bound, plan.gap, list(plan.warnings)) == (
        "fast",
        None,
        None,
        plan.to_dict()["warnings"],
    )
    assert plan.objective > 0
    jobs = {job.id: (job.start, len(job.gpus), job.stop) for job in plan.jobs}
    assert (jobs["running"], jobs["train"][0]) == ((0, 2, None), 1)
    assert (plan.start_of("train"), plan.start_of("too-big")) == (1, None)
    assert [(job.id, bool(job.reason)) for job in plan.waiting] == [("too-big", True)]
    waits = {wait.id: (wait.expected_start, bool(wait.reason)) for wait in plan.waits}
    assert waits == {"train": (1, True), "too-big": (None, True)}
    assert [(service.name, len(service.gpus)) for service in plan.services] == [("chat", 6)]
    assert gpuplan.plan(problem).mode == "fast"
    assert gpuplan.plan(problem, "fifo").mode == "fifo"


def test_a_wrong_file_raises_the_documented_errors():
    with pytest.raises(gpuplan.InputError) as raised:
        gpuplan.load_problem("missing.yaml")
    assert isinstance(raised.value, gpuplan.GpuplanError)
