"""Installations for any test to use: an empty one, and one with champions."""

import shutil

import pytest
from filelock import FileLock

from gpuplan.installation import open_installation
from gpuplan.training.learners import read_learners
from gpuplan.training.retraining import retrain_model
from tests.installations import DEMAND, RUN_TIME, Clock, small_cluster
from tests.mlflow_folders import relocate_mlflow


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def installation(tmp_path, clock):
    with open_installation(small_cluster(tmp_path), clock) as installation:
        yield installation


@pytest.fixture(scope="session")
def trained(tmp_path_factory, worker_id):
    """A state folder with a champion of each forecaster, made once for all workers. Tests work on copies."""
    own = tmp_path_factory.getbasetemp()
    shared = own if worker_id == "master" else own.parent
    state_dir, done = shared / "trained", shared / "trained.done"
    with FileLock(shared / "trained.lock"):
        if not done.exists():
            with open_installation(small_cluster(state_dir), Clock()) as installation:
                results = [
                    retrain_model(installation.settings, learner) for learner in read_learners(installation)
                ]
            assert [(result.name, result.promoted) for result in results] == [
                (RUN_TIME, True),
                (DEMAND, True),
            ]
            done.touch()
    return state_dir


@pytest.fixture
def with_champions(trained, tmp_path_factory, clock):
    state_dir = shutil.copytree(trained, tmp_path_factory.mktemp("state"), dirs_exist_ok=True)
    relocate_mlflow(state_dir, trained)
    with open_installation(small_cluster(state_dir), clock) as installation:
        yield installation
