"""/health reads no stored cycle, and still tells whether the database works."""

from sqlalchemy import text

from gpuplan.storage.database import writing
from gpuplan.storage.schema import Document
from tests.web.builders import cycle_on, job
from tests.web.test_api import client_of


def test_health_reads_nothing_that_grows_with_the_queue(installation, monkeypatch):
    cycle_on(installation, waiting=[job("a"), job("b")])
    client, read = client_of(installation), []
    load = Document.process_result_value
    monkeypatch.setattr(Document, "process_result_value", lambda *given: read.append(1) or load(*given))
    assert (client.get("/health").status_code, read) == (200, [])
    client.get("/api/v1/status")
    assert read


def test_a_database_that_opens_but_has_lost_a_table_is_not_well(installation):
    cycle_on(installation)
    with writing(installation.engine) as connection:
        connection.execute(text("DROP TABLE latest"))
    health = client_of(installation).get("/health")
    assert (health.status_code, health.json()["database"], health.json()["planner"]) == (503, False, True)


def test_health_creates_no_database(installation, tmp_path):
    health = client_of(installation, state_dir=tmp_path / "new").get("/health").json()
    assert (health["database"], health["planner"], (tmp_path / "new").exists()) == (True, False, False)
