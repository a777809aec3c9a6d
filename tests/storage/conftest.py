import pytest

from gpuplan.storage.database import open_database


@pytest.fixture
def engine(tmp_path):
    with open_database(tmp_path) as engine:
        yield engine
