import pytest

from gpuplan.installation import open_installation
from tests.browser.chromium import launch
from tests.browser.server import serve
from tests.installations import Clock, small_cluster


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright runs, its event loop is in the way of other tests."""
    with launch() as browser:
        yield browser


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("GPUPLAN_API_TOKEN", raising=False)


@pytest.fixture
def installation(tmp_path):
    with open_installation(small_cluster(tmp_path), Clock()) as installation:
        yield installation


@pytest.fixture
def url(installation):
    with serve(installation.settings, installation.clock) as url:
        yield url
