"""Installations for any test to use: an empty one, and one with champions."""

import shutil
from unittest.mock import patch

import pytest
from filelock import FileLock

from gpuplan.forecast.demand import training as demand_training
from gpuplan.installation import open_installation
from gpuplan.training import tracking
from gpuplan.training.learners import read_learners
from gpuplan.training.retraining import retrain_model
from gpuplan.training.tracking import open_mlflow
from tests.installations import DEMAND, RUN_TIME, Clock, small_cluster


@pytest.fixture(scope="session")
def empty_mlflow(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("empty")
    with open_mlflow(small_cluster(state_dir)):
        return state_dir


@pytest.fixture
def quick_training(request, monkeypatch):
    """For tests of what is done with a model, and not of how good it is.

    The demand model learns from a quarter of the usual forecasts, and a new MLflow database is copied from an
    empty one, since migrating it takes seconds.
    """
    create = tracking._create

    def copy_empty(folder):
        with patch.object(tracking, "_create", create):
            empty = request.getfixturevalue("empty_mlflow")
        shutil.copy(empty / "mlflow" / "mlflow.db", folder)

    monkeypatch.setattr(tracking, "_create", copy_empty)
    monkeypatch.setattr(demand_training, "ORIGINS_IN_ALL", demand_training.FEWEST_ORIGINS_EACH)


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
    with open_installation(small_cluster(state_dir), clock) as installation:
        yield installation
