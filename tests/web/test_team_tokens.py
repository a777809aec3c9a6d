"""A team's token reads that team's jobs and services, and nothing of another team's."""

import re
from itertools import product

import pytest
from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from fastapi.routing import iter_route_contexts
from pydantic import create_model
from typer.testing import CliRunner

from gpuplan.cli.app import app as cli
from gpuplan.controller.status import viewer as viewer_module
from gpuplan.controller.status import views
from gpuplan.controller.status.overview import read_status
from gpuplan.controller.status.team_wording import WITHHELD, for_team
from gpuplan.controller.status.viewer import Viewer
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.errors import InputError, OutageError
from gpuplan.model.units import HOUR
from gpuplan.storage.audit import actor, read_audit
from gpuplan.training.champions import Models
from gpuplan.web.access import require_safe
from tests.installations import Clock, config_of, small_cluster
from tests.web.two_teams import (
    GIVEN_UP,
    MARK,
    OPERATORS_TOKEN,
    OTHER,
    TAKEN_OVER,
    app_of,
    client_with,
    play,
    token_of,
    two_teams,
)

ESTIMATE = {"method": "lora", "params": "8B", "tokens": "200M"}
HOUR_AT_NOON = "from 2026-03-02T12:00:00Z to 2026-03-02T13:00:00Z"
OWN_LIVE = {
    TAKEN_OVER,
    *(f"red-{x}" for x in ("runs", "blocked", "follows", "huge", "refused", "held", "dear")),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with open_installation(two_teams(tmp_path_factory.mktemp("state")), Clock()) as installation:
        play(installation)
        yield installation


@pytest.fixture
def app(shared, monkeypatch):
    monkeypatch.setenv("GPUPLAN_API_TOKEN", OPERATORS_TOKEN)
    return app_of(shared)


@pytest.fixture
def red(app, shared):
    return client_with(app, token_of(shared, "red"))


@pytest.fixture
def operator(app):
    return client_with(app, OPERATORS_TOKEN)


def requests_to(app):
    """Each route with each kind of id, bare and with each of its parameters. None of them holds the mark."""
    ids = [*sorted(OWN_LIVE), "red-old", GIVEN_UP, "hog", "old-1", "name"]
    for route in iter_route_contexts(app.routes):
        paths = {re.sub(r"{.*?}", job_id, route.path) for job_id in ids}
        fields = route.dependant.query_params if getattr(route, "dependant", None) else []
        names = [field.alias for field in fields]
        needed = {name: value for name, value in ESTIMATE.items() if name in names}
        varied = product(set(names) - set(needed), ["team", "user", "hog", "waiting", TAKEN_OVER, GIVEN_UP])
        yield from product(paths, [needed, *(needed | {name: value} for name, value in varied)])
    yield "/no/such/page", {}


def test_no_route_tells_a_team_anything_of_another(app, red, operator):
    opened, marked = set(), set()
    for path, query in requests_to(app):
        answer = red.get(path, params=query, headers={"accept": "text/html,*/*"})
        assert MARK not in f"{answer.text} {answer.headers}".lower(), (path, query)
        assert answer.status_code in (200, 403, 404, 422) or path == "/health", (path, query)
        if answer.status_code == 200:
            opened.add(path)
        if not query and MARK in operator.get(path).text:
            marked.add(path)
    # The walk would prove nothing if the team were shut out, or if there were nothing to hide.
    api = {
        f"/api/v1/{name}" for name in ("status", "jobs", "plan", "audit", "jobs/red-blocked", "jobs/red-old")
    }
    assert api <= opened & marked
    assert {"/", "/queue", "/jobs/red-blocked", "/jobs/red-old"} <= opened & marked
    assert "/metrics" in marked - opened


def test_a_new_route_is_closed_until_it_asks_who_is_viewing(app, red, operator):
    done = []
    app.get("/new")(lambda: MARK)
    app.post("/new")(lambda: done.append(True))
    assert (red.get("/new").status_code, red.post("/new").status_code, done) == (403, 403, [])
    assert operator.get("/new").json() == MARK


def test_a_team_that_mistypes_an_address_is_led_on_but_no_closed_route_answers_it(app, red):
    assert red.get("/queue/?q=red", follow_redirects=False).headers["location"].endswith("/queue?q=red")
    lost = red.get("/qeueu")
    assert (lost.status_code, "There is no page at" in lost.text) == (404, True)
    assert red.get("/api/v1/stauts").json() == {"detail": "Not Found"}
    router = APIRouter()
    for place, prefix in ((app, "/direct"), (router, "/included")):
        place.get(f"{prefix}/{{code}}")(lambda code: PlainTextResponse(MARK, int(code)))
    app.include_router(router)
    app.mount("/mounted", PlainTextResponse(MARK, 404))
    for path in ("/metrics/", "/direct/404", "/direct/307", "/included/404", "/included/307", "/mounted/a"):
        assert red.get(path).status_code == 403, path


def test_no_route_tells_a_team_the_text_of_an_error(red, operator, monkeypatch):
    def broken(*_):
        raise OutageError(f"/srv/{MARK}/gpuplan.db cannot be read.")

    for read in ("journal.Journal.last_cycle", "journal.Journal.digest", "history.History.jobs"):
        monkeypatch.setattr(f"gpuplan.storage.{read}", broken)
    routes = ("status", "jobs", "jobs/red-old", "plan", "audit", "estimate")
    for path in ("/queue", "/jobs/red-old", *(f"/api/v1/{route}" for route in routes)):
        told = red.get(path, params=ESTIMATE)
        assert (told.status_code, WITHHELD in told.text, MARK in told.text) == (503, True, False), path
    assert MARK in operator.get("/api/v1/status").json()["detail"]


def test_an_estimate_tells_a_team_no_fault_of_the_installation(app, shared, operator, monkeypatch):
    def broken(*_):
        raise InputError("/srv/private cannot be used.")

    team = client_with(app, token_of(shared, OTHER))
    monkeypatch.setattr("gpuplan.training.champions.open_mlflow", broken)
    (shared.settings.state_dir / "mlflow").mkdir()
    try:
        told, whole = (client.get("/api/v1/estimate", params=ESTIMATE).text for client in (team, operator))
    finally:
        (shared.settings.state_dir / "mlflow").rmdir()
    assert ("/srv/private" in whole, "/srv/private" in told, WITHHELD in told) == (True, False, True)
    monkeypatch.setattr("gpuplan.installation.open_database", broken)
    answer = team.get("/api/v1/estimate", params=ESTIMATE)
    assert (answer.status_code, answer.json()) == (503, {"detail": WITHHELD})


def test_a_new_field_is_hidden_until_it_is_allowed(shared, monkeypatch):
    later = create_model("Later", __base__=views.Status, news=(str, ""))
    monkeypatch.setitem(viewer_module._ALLOWED, later, viewer_module._ALLOWED[views.Status])
    whole = later(**dict(read_status(shared.settings, shared.clock())), news=MARK)
    assert Viewer("red").status(whole, shared.settings).news == ""


def test_a_team_reads_its_own_jobs_and_services_and_counts_only_those(red, operator):
    status, whole = red.get("/api/v1/status").json(), operator.get("/api/v1/status").json()
    jobs = {job["id"]: job for job in status["jobs"]}
    assert set(jobs) == OWN_LIVE
    assert (status["waiting_jobs"], status["waiting_gpus"]) == (7, 8 + 1 + 16 + 1 + 64 + 1 + 8)
    assert status["services"] == [service for service in whole["services"] if service["name"] == "search"]
    assert jobs["red-runs"] in whole["jobs"]
    assert jobs["red-blocked"]["reason"].startswith("The GPUs that it needs are")
    assert jobs["red-refused"]["backoff"]["reason"] == WITHHELD
    assert jobs["red-follows"]["reason"] == "It depends on a job that must end first."
    assert jobs[TAKEN_OVER]["reason"] == "It can never fit: it needs 64 GPUs, and the cluster has 16."
    assert jobs["red-held"]["reason"] == "An operator holds it."
    assert jobs["red-dear"]["reason"].endswith("it may take 800 GPU-hours, which is over 500.")
    assert [(each["kind"], each["note"]) for each in status["directives"]] == [("hold", ""), ("drain", "")]
    assert [budget["team"] for budget in status["budgets"]] == ["red"]
    assert any(warning.startswith("Team red is projected") for warning in status["warnings"])
    [held] = red.get("/api/v1/jobs/red-held").json()["audit"]
    assert (held["reason"], held["actor"]) == ("Directive 1: Job red-held is held.", "ops")
    assert red.get("/api/v1/jobs", params={"team": OTHER}).json()["jobs"] == []
    plan = red.get("/api/v1/plan").json()
    assert {run["id"] for run in plan["jobs"]} | set(plan["unplaced"]) == OWN_LIVE


@pytest.mark.parametrize("route", ["/api/v1/jobs", "/jobs"])
def test_another_teams_job_is_like_one_that_never_was(red, route):
    def answer(job_id):
        found = red.get(f"{route}/{job_id}")
        return found.status_code, re.sub(rf"\b{job_id}\b", "ID", found.text)

    assert answer("absent")[0] == 404
    assert answer("absent") == answer(f"{MARK}hog") == answer(f"{MARK}old-1") == answer(GIVEN_UP)
    assert "red-held" in answer("eld")[1]  # Hints come only from its own jobs.
    assert red.get("/api/v1/audit", params={"subject": f"{MARK}refused"}).json()["entries"] == []


def test_the_audit_log_follows_an_id_from_team_to_team(red):
    def entries(**query):
        return red.get("/api/v1/audit", params=query).json()["entries"]

    assert entries(subject=TAKEN_OVER) == entries(subject="\0") == []
    assert [entry["nodes"] for entry in entries(subject=GIVEN_UP)] == [{"node-0": 1}]
    stop, start = red.get("/api/v1/jobs/red-old").json()["audit"]
    assert (stop["reason"], start["error"]) == ("Its GPUs went to a more urgent job.", WITHHELD)
    assert entries(subject="red-old") == [stop, start]
    assert entries(limit=3) == entries()[-3:]  # Others' entries do not use up the limit.


def test_an_estimate_learns_from_no_other_teams_jobs(red, operator):
    assert operator.get("/api/v1/estimate", params=ESTIMATE | {"team": "red"}).json()["history"]["peers"] > 0
    assert red.get("/api/v1/estimate", params=ESTIMATE).json()["history"] is None
    asked = [red.get("/api/v1/estimate", params=ESTIMATE | {"team": team}) for team in (OTHER, "absent")]
    assert {(answer.status_code, answer.text) for answer in asked} == {(403, asked[1].text)}


def test_an_estimate_learns_from_the_teams_own_jobs(app, shared):
    own = client_with(app, token_of(shared, OTHER)).get("/api/v1/estimate", params=ESTIMATE).json()
    assert own["history"]["team"] == OTHER


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("Job 7 was the most urgent that had room and was worth its risk.",) * 2,
        ("It cannot fit while nodes a and b are drained and node c has failed.",) * 2,
        (
            "Job 77 was the most urgent that had room and was worth its risk.",
            "Its GPUs went to a job that was to start.",
        ),
        (
            "Job 8 has waited so long that it reserved nodes.",
            "Another job has waited so long that it reserved nodes.",
        ),
        (
            "It waits for account zq's GrpTRES of gres/gpu=8.",
            "It waits for a usage limit, GrpTRES of gres/gpu=8.",
        ),
        (
            "There would be room, but node m is drained. The GPUs that it needs are held by job zq.",
            "There would be room, but node m is drained. The GPUs that it needs are held by other work.",
        ),
        (
            "At 2026-03-02T12:00:00Z, 22 GPUs are free, but as 7, 7 and 8 on separate nodes, and it needs 16 "
            "in whole nodes. Something new about zq.",
            "At 2026-03-02T12:00:00Z, 22 GPUs are free, but as 7, 7 and 8 on separate nodes, and it needs 16 "
            f"in whole nodes. {WITHHELD}",
        ),
        (
            f"It would overlap maintenance window zq on node n, {HOUR_AT_NOON}.",
            f"It would overlap a maintenance window on node n, {HOUR_AT_NOON}.",
        ),
        (
            "JobSet lab/7 asks for no GPU, so gpuplan will not start it.",
            "It asks for no GPU, so gpuplan will not start it.",
        ),
        ("ops holds it. zq asks for no GPU, so it waits.", "An operator holds it."),
        ("Service zq needs 6 GPUs for its forecast demand.", "A service needs the GPUs for its demand."),
    ],
)
def test_a_reason_keeps_what_names_nobody_else(reason, told):
    assert for_team(reason, "7") == told


def test_what_the_planner_says_in_an_ordinary_day_is_not_withheld(tmp_path):
    """A reason that is reworded elsewhere must be reworded for teams too."""
    told = set()
    settings = small_cluster(tmp_path, simulation={"job_load": 2})
    with open_installation(settings, clock := Clock()) as installation:
        for _ in range(6):
            clock.now += 4 * HOUR
            commit(installation, Models())
            told |= {(job.reason, job.id) for job in read_status(settings, clock()).jobs if job.reason}
        told |= {(record.reason, record.subject) for record in read_audit(installation.engine)}
    assert len(told) > 20
    assert [reason for reason, job_id in told if WITHHELD in for_team(reason, job_id)] == []


def test_an_operator_makes_lists_and_revokes_a_token_while_the_server_runs(app, shared, tmp_path):
    def run(*arguments):
        config = str(config_of(shared.settings, tmp_path))
        return CliRunner().invoke(cli, ["token", *arguments, "-c", config], catch_exceptions=False)

    made = run("create", "green")
    secret, [token_id, _, team] = made.stdout.strip(), run("list", "green").stdout.split()
    assert (team, token_id in made.stderr, "The teams are red" in made.stderr) == ("green", True, True)
    assert not any(secret.encode() in file.read_bytes() for file in shared.settings.state_dir.glob("*.*"))
    client = client_with(app, secret)
    assert client.get("/api/v1/jobs").json()["jobs"] == []
    assert client_with(app, "").get("/api/v1/jobs", auth=("anyone", secret)).status_code == 200
    assert client_with(app, f"{secret}0").get("/api/v1/jobs").status_code == 401
    run("revoke", secret)
    assert not any(secret.encode() in file.read_bytes() for file in shared.settings.state_dir.glob("*.*"))
    assert client.get("/api/v1/jobs").status_code == 401
    with pytest.raises(InputError, match="No such token"):
        run("revoke", token_id)
    logged = read_audit(shared.engine, subject=f"token {token_id}")
    assert [(each.action, each.reason, each.actor) for each in logged] == [
        ("token", f"It was {change}, for team green.", actor()) for change in ("created", "revoked")
    ]
    assert client_with(app, token_of(shared, "green")).get("/api/v1/audit").json()["entries"] == []


def test_a_server_cannot_be_set_up_so_that_a_teams_token_limits_nothing(shared, monkeypatch):
    monkeypatch.delenv("GPUPLAN_API_TOKEN", raising=False)
    token = token_of(shared, "red")
    refused = client_with(app_of(shared), token).get("/api/v1/status")
    assert (refused.status_code, "must start it with GPUPLAN_API_TOKEN" in refused.text) == (403, True)
    monkeypatch.setenv("GPUPLAN_API_TOKEN", token)
    with pytest.raises(InputError, match="a team's token"):
        require_safe(shared.settings)
