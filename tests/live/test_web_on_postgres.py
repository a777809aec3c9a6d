"""Team tokens, /health and the webhook's news on a real PostgreSQL, also while it is down."""

from gpuplan.config.connections import DatabaseSettings
from gpuplan.installation import open_installation
from gpuplan.web.webhook.news import Reported
from tests.installations import Clock
from tests.live.postgres_rig import database_url, postgres  # noqa: F401
from tests.web.two_teams import MARK, OPERATORS_TOKEN, app_of, client_with, play, token_of, two_teams


def test_a_team_and_the_probes_with_the_database_up_and_down(postgres, database_url, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("GPUPLAN_API_TOKEN", OPERATORS_TOKEN)
    settings = two_teams(tmp_path).model_copy(update={"database": DatabaseSettings(url=database_url)})
    with open_installation(settings, clock := Clock()) as installation:
        play(installation)
        red = client_with(app_of(installation), token_of(installation, "red"))
    for path in ("status", "plan", "audit", "audit?subject=red-old", "jobs/red-old"):
        text = red.get(f"/api/v1/{path}").text
        assert ("red-" in text, MARK in text) == (True, False), path
    assert red.get("/api/v1/audit?subject=%00").json()["entries"] == []
    assert red.get("/health").json()["database"]
    memory = Reported(audit_id=0)
    assert {event.topic for event in memory.news(settings, clock(), None)} == {
        "stopped",
        "cannot_start",
        "budget",
    }

    postgres.stop()
    try:
        assert not red.get("/health").json()["database"]
        refused = red.get("/api/v1/status")
        assert (refused.status_code, database_url in refused.text) == (503, False)
        later = [event.kind for wait in (60, 180) for event in memory.news(settings, clock() + wait, None)]
        assert "database_down" in later
    finally:
        postgres.start()
    assert red.get("/api/v1/status").status_code == 200
