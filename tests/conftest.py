import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from gpuplan.flows.tether import GC_THRESHOLD

gc.set_threshold(GC_THRESHOLD)  # As the command does.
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
