"""Installing on a real control plane: the manifests, their rights, and what `doctor` finds."""

# ruff: noqa: F811

import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.discovery import discover_kubernetes
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.model.snapshot import StartJob
from tests.live.kubernetes_rig import (  # noqa: F401
    DEPLOY,
    HPAS,
    PODS,
    cluster,
    control_plane,
    until,
)

CHAT = {"name": "chat", "deployment": "default/chat", "replica_gpus": 2, "max_gpus": 12, "swap_cap": 12}


@pytest.fixture
def manage(cluster, tmp_path):
    return lambda **settings: Kubernetes(Settings.load(cluster.configure(tmp_path, **settings)))


def define(cluster, group, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    plural = f"{kind.lower()}s"
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"plural": plural, "kind": kind},
        "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": schema}],
    }
    definition = {"metadata": {"name": f"{plural}.{group}"}, "spec": spec}
    cluster.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    cluster.kubectl("wait", "--for=condition=Established", f"crd/{plural}.{group}")


def test_the_api_server_accepts_the_manifests_without_a_warning(cluster, tmp_path):
    checked = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", DEPLOY)
    assert "deployment.apps/gpuplan created" in checked.stdout
    assert checked.stderr == ""
    config_map = next(yaml.safe_load_all((DEPLOY / "gpuplan.yaml").read_text()))
    (tmp_path / "shipped.yaml").write_text(config_map["data"]["gpuplan.yaml"])
    assert Settings.load(tmp_path / "shipped.yaml").managers == ("kubernetes",)


def test_discovery_and_checks_need_only_the_rights_to_observe(cluster, manage, tmp_path):
    cluster.deploy("chat", 2)
    cluster.submit("a", 4)
    manager = manage(services=[CHAT])
    assert {finding.level for finding in manager.check()} == {"ok"}
    cluster.kubectl("delete", "clusterrolebinding/gpuplan-apply")
    try:
        errors = until(lambda: [finding for finding in manager.check() if finding.level == "error"])
        found = discover_kubernetes(Settings.load(tmp_path / "gpuplan.yaml").kubernetes)
        [refusal] = manager.apply([StartJob("default/a", {"n1": 4})])
    finally:
        cluster.kubectl("apply", "-f", cluster.folder / "rbac.yaml")
    assert "patch jobs" in errors[0].what and "rbac-apply.yaml" in errors[0].fix
    assert "403" in refusal.reason
    assert (len(found.nodes), found.queues, found.services[0].deployment) == (3, ["batch"], "default/chat")


def test_checks_name_a_rival_queue_and_a_missing_deployment(cluster, manage):
    define(cluster, "scheduling.volcano.sh", "PodGroup")
    try:
        findings = {f.level: f.what for f in manage(services=[CHAT]).check()}
    finally:
        cluster.kubectl("delete", "crd/podgroups.scheduling.volcano.sh")
    assert "Volcano is installed" in findings["warning"]
    assert "no Deployment default/chat" in findings["error"]
