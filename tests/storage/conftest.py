import pytest

from gpuplan.storage.database import open_database
from tests.installations import small_cluster


@pytest.fixture
def database_url():
    """SQLite. tests/live/test_postgres.py runs these tests again with a server's address."""
    return


@pytest.fixture
def settings(tmp_path, database_url):
    return small_cluster(tmp_path / "50% odd? name", database={"url": database_url})


@pytest.fixture
def engine(settings):
    with open_database(settings) as engine:
        yield engine
