import os
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from filelock import FileLock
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

# A shuffled run starts with these, so that no worker is left with a long one at the end. The second needs no
# planner, which leaves the first time to compile Numba's kernels for both.
FIRST_FILES = [
    "tests/simulation/test_replay.py",
    "tests/ingest/test_job_tables.py",
    "tests/controller/supervision/test_up.py",
    "tests/cli/test_operating.py",
    "tests/training/test_retraining.py",
    "tests/flows/test_size.py",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput") and config.getoption("random_order_enabled"):
        places = {config.rootpath / name: place for place, name in enumerate(FIRST_FILES)}
        items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(autouse=True)
def _own_environment():
    """Commands set variables for Prefect and MLflow, which must not reach the next test."""
    with patch.dict(os.environ):
        yield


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
