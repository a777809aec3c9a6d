import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpuplan.environment import tune_garbage_collector
from gpuplan.installation import open_installation
from gpuplan.training.learners import read_learners
from gpuplan.training.retraining import retrain_model
from tests.installations import DEMAND, RUN_TIME, Clock, small_cluster
from tests.mlflow_folders import relocate_mlflow

tune_garbage_collector()  # As the command does.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("GPUPLAN_REFERENCE_DATA")
    if not folder:
        pytest.skip("set GPUPLAN_REFERENCE_DATA to the folder with the referees and the public traces")
    return Path(folder).resolve()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def installation(tmp_path, clock):
    with open_installation(small_cluster(tmp_path), clock) as installation:
        yield installation


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A state folder with a champion of each forecaster. Tests work on copies of it."""
    state_dir = tmp_path_factory.mktemp("trained")
    with open_installation(small_cluster(state_dir), Clock()) as installation:
        results = [retrain_model(installation.settings, learner) for learner in read_learners(installation)]
    assert [(result.name, result.promoted) for result in results] == [(RUN_TIME, True), (DEMAND, True)]
    return state_dir


@pytest.fixture
def with_champions(trained, tmp_path_factory, clock):
    state_dir = shutil.copytree(trained, tmp_path_factory.mktemp("state"), dirs_exist_ok=True)
    relocate_mlflow(state_dir, trained)
    with open_installation(small_cluster(state_dir), clock) as installation:
        yield installation
