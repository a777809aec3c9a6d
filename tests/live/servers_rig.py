"""A Prefect and an MLflow server that gpuplan did not start. MLflow serves its own artifacts."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest

from gpuplan.controller.supervision.servers import free_port, mlflow_server, prefect_server


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    home, ports = tmp_path_factory.mktemp("servers"), (free_port(), free_port())
    with (
        patch.dict("os.environ"),
        prefect_server(home, ports[0], for_up=False) as prefect,
        mlflow_server(home, ports[1], f"sqlite:///{home / 'mlflow.db'}") as mlflow,
    ):
        prefect.wait_until_ready()
        mlflow.wait_until_ready()
        sections = {"prefect": {"url": prefect.url}, "mlflow": {"url": mlflow.url}}
        yield SimpleNamespace(home=home, port=ports[0], url=prefect.url, sections=sections)
