import pytest

from gpuplan.installation import open_installation
from tests.installations import Clock, small_cluster


@pytest.fixture
def installation(tmp_path, monkeypatch):
    """One node of eight GPUs, and a service that takes part if a scene gives it a holding."""
    monkeypatch.delenv("GPUPLAN_API_TOKEN", raising=False)
    settings = small_cluster(tmp_path, nodes=[{"name": "node", "count": 1, "gpus": 8}])
    with open_installation(settings, Clock()) as installation:
        yield installation
