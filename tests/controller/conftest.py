import pytest

from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.training.champions import Models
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
