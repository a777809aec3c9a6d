"""The rights that are shipped, against those that the code says that it needs."""

from itertools import product
from pathlib import Path

import yaml

from gpuplan.integrations.kubernetes import rights
from gpuplan.integrations.kubernetes.resources import Right

DEPLOY = Path(__file__).parents[3] / "deploy"


def granted_by(objects):
    rules = (rule for each in objects if each["kind"] == "ClusterRole" for rule in each["rules"])
    return {
        Right(*one) for rule in rules for one in product(rule["apiGroups"], rule["resources"], rule["verbs"])
    }


def test_the_charts_table_is_up_to_date():
    assert (DEPLOY / "helm/gpuplan/rights.yaml").read_text() == rights.chart_table(), "run `make rights`"


def test_the_plain_manifests_grant_what_jobs_and_deployments_need():
    observe, apply = (
        granted_by(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))
        for name in ("rbac.yaml", "rbac-apply.yaml")
    )
    needs = rights.always(), rights.of_workloads()["Job"], rights.of_services()["Deployment"]
    assert observe == {right for each in needs for right in each.observe}
    assert apply == {right for each in needs for right in each.apply}
