from pathlib import Path

import yaml

from tests.harness import forked

FLOWS = Path(__file__).parents[2] / "flows"
LOAD = """
import sys
from prefect.flows import load_flow_from_entrypoint
for flow in map(load_flow_from_entrypoint, sys.argv[1:]):
    print(flow.name, *flow.parameters.required)
"""


def test_each_deployment_names_a_flow_and_gives_its_parameters(tmp_path):
    deployments = yaml.safe_load((FLOWS / "prefect.yaml").read_text())["deployments"]
    entry_points = [deployment["entrypoint"] for deployment in deployments]
    result = forked(FLOWS, *entry_points, script=LOAD, PREFECT_HOME=str(tmp_path))
    assert result.returncode == 0, result.stderr
    loaded = result.stdout.splitlines()
    assert loaded == ["replan config", "retrain config"]
    assert loaded == [" ".join([deployment["name"], *deployment["parameters"]]) for deployment in deployments]
