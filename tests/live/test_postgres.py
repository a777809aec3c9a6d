"""The storage tests again on a real PostgreSQL, and what only a server can do to gpuplan."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, select

from gpuplan.model.errors import GpuplanError, OutageError
from gpuplan.storage import postgres as server
from gpuplan.storage import sqlite
from gpuplan.storage.audit import read_audit
from gpuplan.storage.database import MIGRATIONS, open_database, writer_lock
from gpuplan.storage.journal import Journal
from tests.compatibility.recorded import unpack
from tests.installations import small_cluster
from tests.live.postgres_rig import database_url, postgres  # noqa: F401
from tests.storage.conftest import engine, settings  # noqa: F401
from tests.storage.test_control import *  # noqa: F403
from tests.storage.test_database import *  # noqa: F403
from tests.storage.test_history import *  # noqa: F403
from tests.storage.test_imports import *  # noqa: F403
from tests.storage.test_job_fields import *  # noqa: F403
from tests.storage.test_journal import *  # noqa: F403
from tests.storage.test_utilization import *  # noqa: F403

# ruff: noqa: F811


@contextmanager
def writer_on_another_machine(settings, name):
    """It shares the database, but no lock file."""
    own = settings.model_copy(update={"state_dir": settings.state_dir / name})
    with open_database(own) as engine, writer_lock(engine, own.state_dir):
        yield Journal(engine)


@pytest.mark.parametrize("name", ["connected", "simulated"])
def test_what_release_0_1_stored_is_migrated_as_it_is_on_sqlite(settings, tmp_path, name):
    state_dir, tables = unpack(tmp_path) / name / "state", MetaData()
    old, new = sqlite.engine_for(state_dir / "gpuplan.db"), server.engine_for(settings.database.url)
    with old.connect() as source, new.begin() as target:
        config = Config(attributes={"connection": target})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "0001")
        tables.reflect(target, only=["latest", "audit"])
        for table in tables.sorted_tables:
            target.execute(table.insert(), source.execute(select(table)).mappings().all())
    old.dispose()
    new.dispose()

    def content(settings):
        with open_database(settings) as engine:
            journal = Journal(engine)
            return (
                journal.last_cycle("apply"),
                journal.last_cycle("shadow"),
                journal.last_solve(),
                read_audit(engine),
            )

    migrated = content(settings)
    assert migrated == content(small_cluster(state_dir))
    assert migrated[0].context.scheduler_state.plan.starts


def test_writers_on_several_machines_take_turns(settings):
    def count(name):
        with writer_on_another_machine(settings, name) as journal:
            for _ in range(20):
                journal.put("count", (journal.get("count") or 0) + 1)
            return journal.get("count")

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(count, "abc")) == [20, 40, 60]
    assert not list(settings.state_dir.rglob("*.db"))


def test_an_open_database_survives_a_restart(engine, postgres, settings):
    Journal(engine).put("count", 1)
    postgres.restart()
    with writer_lock(engine, settings.state_dir):
        Journal(engine).put("count", Journal(engine).get("count") + 1)
    assert Journal(engine).get("count") == 2


def test_a_writer_that_lost_its_lock_in_a_restart_stores_nothing(engine, postgres, settings):
    with pytest.raises(OutageError), writer_on_another_machine(settings, "first") as first:
        postgres.restart()
        with writer_on_another_machine(settings, "second") as second:
            second.put("writer", "second")
        first.put("writer", "first")
    assert Journal(engine).get("writer") == "second"


def test_a_wrong_password_is_no_outage_and_is_not_printed(settings, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "not-the-password")
    with pytest.raises(GpuplanError, match="password in PGPASSWORD") as error, open_database(settings):
        pass
    assert not isinstance(error.value, OutageError)
    assert "not-the-password" not in f"{error.value} {error.value.__cause__}"


def test_a_server_that_never_answers_is_an_outage(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://gpuplan@127.0.0.1:{silent.getsockname()[1]}/gpuplan"
        settings = small_cluster(tmp_path, database={"url": url})
        with pytest.raises(OutageError, match="timeout expired"), open_database(settings):
            pass
