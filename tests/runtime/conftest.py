import pytest

from gpuplan.runtime.installation import open_installation
from tests.runtime.builders import Clock, small_cluster


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def installation(tmp_path, clock):
    with open_installation(small_cluster(tmp_path), clock) as installation:
        yield installation
