import shutil

import pytest

from gpuplan.runtime.installation import open_installation
from gpuplan.runtime.learners import read_learners
from gpuplan.runtime.retraining import retrain_model
from tests.runtime.builders import DEMAND, RUN_TIME, Clock, small_cluster


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def installation(tmp_path, clock):
    with open_installation(small_cluster(tmp_path), clock) as installation:
        yield installation


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """An installation with a champion of each forecaster, and a copy of its state to restore it from."""
    state_dir, copy = tmp_path_factory.mktemp("state"), tmp_path_factory.mktemp("copy")
    with open_installation(small_cluster(state_dir), Clock()) as installation:
        results = [retrain_model(installation.settings, learner) for learner in read_learners(installation)]
    assert [(result.name, result.promoted) for result in results] == [(RUN_TIME, True), (DEMAND, True)]
    return state_dir, shutil.copytree(state_dir, copy, dirs_exist_ok=True)


@pytest.fixture
def with_champions(trained, clock):
    state_dir, copy = trained
    shutil.copytree(copy, state_dir, dirs_exist_ok=True)
    with open_installation(small_cluster(state_dir), clock) as installation:
        yield installation
