import subprocess
import sys
from pathlib import Path

import yaml

from tests.harness import environment

FLOWS = Path(__file__).parents[2] / "flows"
LOAD = """
import sys
from prefect.flows import load_flow_from_entrypoint
for flow in map(load_flow_from_entrypoint, sys.argv[1:]):
    print(flow.name, *flow.parameters.required)
"""


def test_each_deployment_names_a_flow_and_gives_its_parameters(tmp_path):
    deployments = yaml.safe_load((FLOWS / "prefect.yaml").read_text())["deployments"]
    command = [sys.executable, "-c", LOAD, *(deployment["entrypoint"] for deployment in deployments)]
    variables = environment(PREFECT_HOME=str(tmp_path), DO_NOT_TRACK="true")
    loaded = subprocess.check_output(command, cwd=FLOWS, env=variables, text=True).splitlines()
    assert loaded == ["replan config", "retrain config"]
    assert loaded == [" ".join([deployment["name"], *deployment["parameters"]]) for deployment in deployments]
