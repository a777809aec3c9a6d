import os
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

from gpuplan.environment import tune_garbage_collector

tune_garbage_collector()  # As the command does.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A shuffled run starts with these, so that no worker is left with a long one at the end.
FIRST_FILES = [
    "tests/simulation/test_replay.py",
    "tests/ingest/test_job_tables.py",
    "tests/reports/usage/test_report.py",
    "tests/controller/supervision/test_up.py",
    "tests/cli/test_operating.py",
    "tests/training/test_retraining.py",
    "tests/flows/test_size.py",
]


def pytest_collection(session):
    """Load the fixtures only in a process that runs tests. Their imports would delay the workers' start."""
    session.config.pluginmanager.import_plugin("tests.fixtures")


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
def reluctant_heuristic(monkeypatch):
    """The heuristic finds no stop for another job worth its loss, which leaves those stops to the MILP."""
    monkeypatch.setattr("gpuplan.scheduler.preemption._Preemption._pays", lambda *_: False)
