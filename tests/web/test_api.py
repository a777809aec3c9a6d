import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from gpuplan.config.cluster import TeamSettings
from gpuplan.config.web import WebSettings
from gpuplan.controller.status.overview import read_status
from gpuplan.controller.status.terminal import draw_status
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR
from gpuplan.scheduler.state import Proposal
from gpuplan.storage.state_folder import write_record
from gpuplan.web.access import require_safe
from gpuplan.web.app import create_app
from gpuplan.web.metrics import HEALTH_GAUGES, PLAN_GAUGES
from gpuplan.web.webhook.sender import OUTBOX, Outbox
from tests.harness import forked
from tests.installations import small_cluster
from tests.web.builders import NOW, cycle_on, job

ALERTS = Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml"
TOKEN = "a-token-for-this-test"


def client_of(installation, **changes):
    settings = installation.settings.model_copy(update=changes)
    return TestClient(create_app(lambda: settings, installation.clock), "http://localhost:8470")


def printed_status(installation):
    with (console := Console(width=200)).capture() as captured:
        console.print(draw_status(read_status(installation.settings, installation.clock())))
    return captured.get()


def metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.fixture
def client(installation):
    waiting = [job("research/train", 2), job("research/huge", 64, team="vision")]
    cycle_on(installation, waiting=waiting, holdings={"chat": {"node-0": 2}})
    installation.journal.put_proposal("apply", Proposal(NOW - 90, NOW - 60, cost=100, bound=75))
    return client_of(installation)


def test_the_routes_tell_one_story(client):
    status, plan = client.get("/api/v1/status").json(), client.get("/api/v1/plan").json()
    assert (status["version"], status["cycle"], status["gap"]) == (1, "2026-03-02T12:01:00Z", 0.25)
    assert client.get("/api/v1/jobs").json()["jobs"] == status["jobs"]
    (huge,) = client.get("/api/v1/jobs?state=waiting&team=vision").json()["jobs"]
    assert client.get("/api/v1/jobs/research/huge").json()["job"] == huge
    assert huge["start"] is None
    assert "research/huge" in plan["unplaced"]
    assert plan["services"]["chat"][0] == status["services"][0]["now"]


def test_the_audit_log_is_filtered(installation):
    cycle_on(installation, waiting=[job("a/1", 1), job("a/2", 1)])
    client = client_of(installation)
    queries = ("", "limit=1", "subject=a/1", "since=2026-03-03T00:00:00Z")
    assert [len(client.get(f"/api/v1/audit?{query}").json()["entries"]) for query in queries] == [2, 1, 1, 0]


def test_the_audit_log_and_the_overview_say_who_decided_and_why(installation):
    cycle_on(installation, waiting=[job("research/train", 1)])
    client = client_of(installation)
    [entry] = client.get("/api/v1/audit?subject=research/train").json()["entries"]
    assert (entry["cause"], entry["decided_by"]) == ("replan", "heuristic")
    assert entry["reason"].startswith("Job research/train was the most urgent")
    assert client.get("/api/v1/status").json()["decided_by"] == "heuristic"
    assert entry["reason"] in client.get("/").text


def test_an_estimate_takes_the_commands_options(client):
    query = "method=lora&params=8B&tokens=200M&gpu_type=H100&gpus=2&gpus=4&set=seq_len=512"
    estimate = client.get(f"/api/v1/estimate?{query}").json()
    assert [option["gpus"] for option in estimate["options"]] == [2, 4]
    assert estimate["given"]["seq_len"] == 512


def test_mistakes_get_a_message(client):
    for path, code, words in (
        ("jobs/research/trian", 404, "research/train"),
        ("jobs/%00", 404, "No job"),
        ("audit?limit=0", 422, "limit"),
        ("estimate?method=lora&params=big", 422, "Write it like 8B"),
        ("estimate?method=awq&params=8B&price=nan", 422, "price"),
    ):
        response = client.get(f"/api/v1/{path}")
        assert (response.status_code, words in response.text) == (code, True), path


def test_it_only_reads_and_has_no_page_with_foreign_scripts(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert {method for path in paths.values() for method in path} == {"get"}
    assert "<script" not in client.get("/docs").raise_for_status().text
    assert client.get("/redoc").status_code == 404


def test_health_fails_once_the_planner_is_silent(client, installation):
    assert client.get("/health").status_code == 200
    installation.clock.now += HOUR
    assert client.get("/health").status_code == 503
    assert metrics(client)["gpuplan_planner_up",] == 0


def test_a_broken_database_fails_health_but_not_the_metrics(installation, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    (broken / "gpuplan.db").write_text("Not a database.")
    (broken / "planner.heartbeat").touch()
    client = client_of(installation, state_dir=broken)
    health = client.get("/health")
    parts = {"planner": True, "database": False, "configuration": True, "cycles": True}
    assert (health.status_code, health.json()) == (503, {"version": 1, **parts})
    assert client.get("/api/v1/status").status_code == 503
    assert metrics(client)["gpuplan_database_up",] == 0


@pytest.mark.parametrize("port", ["http", "99999"])
def test_a_server_that_is_run_by_itself_names_a_wrong_port(tmp_path, port):
    script = "import runpy; runpy.run_module('gpuplan.web', run_name='__main__')"
    result = forked(tmp_path, "gpuplan.yaml", "127.0.0.1", port, script=script)
    assert result.returncode == 1
    assert result.stderr == f"error: PORT: '{port}' is not a port. Give a number such as 8470.\n"


def test_every_metric_that_an_alert_names_is_served(client, installation, monkeypatch):
    assert ("gpuplan_recurring_jobs_worsened",) not in metrics(client)
    installation.journal.put("worsened", {"time": 0, "count": 1})
    installation.journal.put("spending", {"month": "2026-03", "zone": "UTC", "since": NOW, "until": NOW})
    write_record(installation.settings.state_dir / OUTBOX, Outbox())
    monkeypatch.setenv("GPUPLAN_WEBHOOK_URL", "http://127.0.0.1/never-called")
    served = metrics(client_of(installation, teams=(TeamSettings(name="red", budget={"gpu_hours": 10}),)))
    assert {name.removeprefix("gpuplan_") for name, *_ in served} == {*HEALTH_GAUGES, *PLAN_GAUGES}
    rules = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    named = {found for r in rules for found in re.findall(r'(gpuplan_\w+)(?:{\w+="(\w+)"})?', r["expr"])}
    assert set() < named <= {(name, label) for name, *labels in served for label in ("", *labels)}
    assert (served["gpuplan_solve_age_seconds",], served["gpuplan_service_gpus", "chat"]) == (90, 2)


def test_every_count_of_waiting_jobs_includes_an_arrays_unlisted_tasks(installation):
    tasks = [job(f"7_{number}", gpus=4) for number in range(5)]
    cycle_on(installation, waiting=tasks, unlisted={"7_4": 19_997})  # Two start, so 20,000 wait.
    client = client_of(installation)
    status, served = client.get("/api/v1/status").json(), metrics(client)
    assert (status["waiting_jobs"], status["waiting_gpus"]) == (20_000, 80_000)
    assert (served["gpuplan_jobs", "waiting"], served["gpuplan_job_gpus", "waiting"]) == (20_000, 80_000)
    assert "2 running · 20,000 waiting" in client.get("/").text
    assert "20,002 jobs" in client.get("/queue").text
    assert "Waiting: 20,000" in printed_status(installation)


def test_each_queue_shows_how_it_is_applied(installation):
    cycle_on(installation)
    queues = [
        {"name": "a", "apply": True},
        {"name": "b", "apply": True, "control": "priority"},
        {"name": "c"},
    ]
    settings = small_cluster(installation.settings.state_dir, services=[], slurm={}, queues=queues)
    on_slurm, told = replace(installation, settings=settings), "b is applied by priority"
    assert f"a is applied by holding its jobs; {told}; c is in shadow" in printed_status(on_slurm)
    assert told in client_of(on_slurm).get("/").text


def test_on_loopback_only_loopback_names_are_answered(installation):
    client = client_of(installation)
    hosts = {"127.0.0.1:8470": 200, "[::1]:8470": 200, "example.org": 400, "localhost.example.org": 400}
    assert {host: client.get("/metrics", headers={"host": host}).status_code for host in hosts} == hosts


def test_off_loopback_it_needs_a_token(installation, monkeypatch):
    exposed = installation.settings.model_copy(update={"web": WebSettings(host="0.0.0.0")})
    for unfit in ("", "short"):
        monkeypatch.setenv("GPUPLAN_API_TOKEN", unfit)
        with pytest.raises(InputError, match="GPUPLAN_API_TOKEN"):
            require_safe(exposed)
    monkeypatch.setenv("GPUPLAN_API_TOKEN", TOKEN)
    client = client_of(replace(installation, settings=exposed))
    headers = {b"": 401, b"Bearer wrong": 401, b"Bearer \xe9": 401, f"Bearer {TOKEN}".encode(): 200}
    assert {h: client.get("/metrics", headers={"authorization": h}).status_code for h in headers} == headers
    assert "planner" in client.get("/health").json()


def test_the_metrics_count_what_the_digest_of_a_long_queue_leaves_out(installation, monkeypatch):
    monkeypatch.setattr("gpuplan.storage.cycles.DIGEST_JOBS", 1)
    monkeypatch.setattr("gpuplan.storage.cycles.DIGEST_WARNINGS", 0)
    waiting = [job("refused", 8), job("huge", 64, submitted=NOW - HOUR), job("next", 8), job("last", 8)]
    cycle_on(installation, waiting=waiting, unlisted={"last": 10}, refusal="No.")
    cycle_on(installation, waiting=waiting, unlisted={"last": 10}, refusal="No.")
    client = client_of(installation)
    warnings = client.get("/api/v1/status").json()["warnings"]
    monkeypatch.setattr(
        "gpuplan.storage.journal.Journal.last_cycle", lambda *_: None
    )  # Only the digest is left.
    served = metrics(client)
    assert (served["gpuplan_jobs", "backed_off"], served["gpuplan_jobs", "waiting"]) == (2, 12)
    assert (served["gpuplan_job_gpus", "backed_off"], served["gpuplan_job_gpus", "waiting"]) == (16, 152)
    assert served["gpuplan_longest_wait_seconds",] == HOUR
    assert served["gpuplan_warnings",] == len(warnings) > 0
