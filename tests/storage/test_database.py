import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import inspect, text

from gpuplan.model.errors import GpuplanError
from gpuplan.storage import database, schema, sqlite
from gpuplan.storage.database import open_database, writer_lock
from gpuplan.storage.journal import Journal

NEXT_MIGRATION = """
from alembic import op
revision, down_revision = "next", {head!r}
def upgrade():
    op.execute('DELETE FROM latest')
    {then}
"""


def scalar(engine, query):
    with engine.connect() as connection:
        return connection.scalar(text(query))


@pytest.fixture
def upgrade_gpuplan(engine, tmp_path, monkeypatch):
    """Store one record, then install a migration that deletes it. Gives the schema from before."""

    def upgrade(then=""):
        Journal(engine).put("marks", {"slurm": 1})
        head = scalar(engine, "SELECT version_num FROM alembic_version")
        migrations = shutil.copytree(database.MIGRATIONS, tmp_path / "migrations")
        (migrations / "versions" / "next.py").write_text(NEXT_MIGRATION.format(head=head, then=then))
        monkeypatch.setattr(database, "MIGRATIONS", migrations)
        return head

    return upgrade


def test_the_migrations_build_the_tables_that_the_code_uses(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_the_database_is_backed_up_before_a_migration(settings, upgrade_gpuplan):
    before = upgrade_gpuplan()
    with open_database(settings) as engine:
        assert Journal(engine).get("marks") is None
        if settings.database.url:
            assert scalar(engine, f"SELECT count(*) FROM gpuplan_schema_{before}.latest WHERE name = 'marks'")
        else:
            backup = sqlite.engine_for(settings.state_dir / f"gpuplan.schema-{before}.db")
            assert Journal(backup).get("marks") == {"slurm": 1}


def test_a_failed_migration_changes_nothing(engine, settings, upgrade_gpuplan):
    upgrade_gpuplan(then="op.drop_table('absent')")
    for _ in range(2):
        with pytest.raises(GpuplanError, match="absent"), open_database(settings):
            pass
    assert Journal(engine).get("marks") == {"slurm": 1}


def test_a_newer_schema_is_refused(engine, settings):
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(GpuplanError, match=r"has schema 9999.*Upgrade gpuplan"), open_database(settings):
        pass


def test_a_database_that_has_lost_its_tables_is_not_taken_for_a_new_one(engine, settings):
    with engine.begin() as connection:
        schema.metadata.drop_all(connection)
        connection.execute(text("DROP TABLE alembic_version"))
    with pytest.raises(GpuplanError, match=r"[Rr]estore"), open_database(settings):
        pass
    assert not inspect(engine).get_table_names()


def test_several_writers_can_be_first_and_lose_no_update(settings):
    def count(_):
        with open_database(settings) as engine, writer_lock(engine, settings.state_dir):
            journal = Journal(engine)
            journal.put("count", (journal.get("count") or 0) + 1)
            return journal.get("count")

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(count, range(8))) == [1, 2, 3, 4, 5, 6, 7, 8]
