import pytest

from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.real_cluster import RealCluster
from gpuplan.training.champions import Models
from tests.controller.site import Site
from tests.installations import config_of, small_cluster


@pytest.fixture
def no_champions(monkeypatch):
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())  # Opening MLflow takes seconds.


@pytest.fixture
def config(tmp_path, no_champions):
    return config_of(small_cluster(tmp_path), tmp_path)


@pytest.fixture
def loop(config, clock):
    loop = EventLoop(config, clock)
    yield loop
    loop.close()


@pytest.fixture
def site(tmp_path, clock, monkeypatch, no_champions):
    site = Site(tmp_path, clock)
    monkeypatch.setattr(RealCluster, "_manager", lambda cluster, _: site.manager(cluster._settings))
    yield site
    site.close()
