import pytest

pytest.register_assert_rewrite("tests.compatibility.probes", "tests.compatibility.recorded")

from tests.compatibility.recorded import unpack  # noqa: E402


@pytest.fixture(autouse=True)
def _away_from_any_installation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)


@pytest.fixture
def installations(tmp_path):
    return unpack(tmp_path / "opened")


@pytest.fixture
def simulated(installations):
    return installations / "simulated"


@pytest.fixture
def connected(installations):
    return installations / "connected"


@pytest.fixture(scope="session")
def untouched(tmp_path_factory):
    """The installations as they were stored. gpuplan must not open these, since it would migrate them."""
    return unpack(tmp_path_factory.mktemp("untouched"))
