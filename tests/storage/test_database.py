import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from gpuplan.domain.errors import GpuplanError
from gpuplan.domain.plan import Proposal
from gpuplan.storage import database, schema
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal

NEXT_MIGRATION = """
from alembic import op
revision, down_revision = "next", {head!r}
def upgrade():
    op.drop_table("proposals")
    {then}
"""


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


@pytest.fixture
def upgrade_gpuplan(tmp_path, monkeypatch):
    """Store one proposal, then install a migration that drops it. Gives the schema from before."""

    def upgrade(then=""):
        with open_database(tmp_path) as engine:
            Journal(engine).add_proposal(0, Proposal())
        [(head,)] = sql(tmp_path / "gpuplan.db", "SELECT version_num FROM alembic_version")
        migrations = shutil.copytree(database.MIGRATIONS, tmp_path / "migrations")
        (migrations / "versions" / "next.py").write_text(NEXT_MIGRATION.format(head=head, then=then))
        monkeypatch.setattr(database, "MIGRATIONS", migrations)
        return head

    return upgrade


def test_the_migrations_build_the_tables_that_the_code_uses(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_the_database_is_backed_up_before_a_migration(tmp_path, upgrade_gpuplan):
    before = upgrade_gpuplan()
    with open_database(tmp_path):
        assert sql(tmp_path / "gpuplan.db", "SELECT version_num FROM alembic_version") == [("next",)]
    assert sql(tmp_path / f"gpuplan.schema-{before}.db", "SELECT count(*) FROM proposals") == [(1,)]


def test_a_failed_migration_changes_nothing(tmp_path, upgrade_gpuplan):
    upgrade_gpuplan(then="op.drop_table('absent')")
    with pytest.raises(GpuplanError, match="no such table"), open_database(tmp_path):
        pass
    assert sql(tmp_path / "gpuplan.db", "SELECT count(*) FROM proposals") == [(1,)]


def test_a_newer_schema_is_refused(engine, tmp_path):
    sql(tmp_path / "gpuplan.db", "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(GpuplanError, match=r"has schema 9999.*Upgrade gpuplan"), open_database(tmp_path):
        pass


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "gpuplan.db").write_text("not a database " * 100)
    with pytest.raises(GpuplanError, match=r"gpuplan\.db.*restore a backup"), open_database(tmp_path):
        pass
    assert (tmp_path / "gpuplan.db").read_text() == "not a database " * 100


def test_a_file_cannot_be_the_state_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(GpuplanError, match="Choose a writable folder"), open_database(tmp_path / "file"):
        pass


def test_several_writers_can_be_first(tmp_path):
    def write(time):
        with open_database(tmp_path / "50% odd? name") as engine:
            Journal(engine).add_proposal(time, Proposal())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    assert sql(tmp_path / "50% odd? name" / "gpuplan.db", "SELECT count(*) FROM proposals") == [(8,)]
