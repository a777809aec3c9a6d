"""Installing on a real control plane: the manifests, their rights, and what `doctor` finds."""

# ruff: noqa: F811

import time
from contextlib import closing
from unittest.mock import patch

import pytest
import yaml
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.kubernetes.api import KubernetesApi
from gpuplan.integrations.kubernetes.discovery import discover_kubernetes
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.workloads.kueue import CHECKS, CONTROLLER
from gpuplan.model.snapshot import StartJob
from gpuplan.storage.state_folder import beat, note_applied, writable_folder
from tests.harness import gpuplan as run
from tests.live import crds
from tests.live.kinds import create_for_all
from tests.live.kubernetes_rig import DEPLOY, RELEASED, cluster, control_plane, until  # noqa: F401
from tests.live.test_kubernetes import CHAT, manage  # noqa: F401

SHADOW = [{"name": "batch"}]


def found(manager, words):
    """The findings that have these words."""
    return [finding for finding in manager.check() if words in finding.what]


def gpuplan(config, *arguments):
    return CliRunner().invoke(app, [*arguments, "-c", str(config)], catch_exceptions=False)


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
    applying, shadow = manage(services=[CHAT]), manage(services=[CHAT], queues=SHADOW)
    assert [finding.level for finding in found(shadow, "right")] == ["ok"]
    assert "error" not in {finding.level for finding in shadow.check()}
    discovery = discover_kubernetes(Settings.load(tmp_path / "gpuplan.yaml").kubernetes)
    assert (len(discovery.nodes), discovery.queues) == (3, ["batch"])
    assert discovery.services[0].deployment == "default/chat"

    [error] = until(lambda: found(applying, "lacks the right"))
    assert error.level == "error" and "patch jobs" in error.what
    assert "deploy/helm/gpuplan" in error.fix and "rbac-apply.yaml" in error.fix
    [refusal] = applying.apply([StartJob("default/a", {"n1": 4})])
    assert "403" in refusal.reason


def test_a_services_kind_decides_the_rights_that_are_checked(cluster, manage):
    manager = manage(services=[CHAT | {"kind": "StatefulSet", "apply": True}])
    assert [finding.level for finding in found(manager, "right")] == ["ok"] * 3
    manage(services=[CHAT | {"apply": True}])
    errors = until(lambda: found(manager, "lacks the right"))
    assert "list statefulsets" in errors[0].what and "patch statefulsets/scale" in errors[1].what


def test_the_plain_manifests_leave_no_right_missing(cluster, manage):
    cluster.deploy("chat", 2)
    manager = manage(services=[CHAT | {"apply": True}])
    cluster.grant_from(DEPLOY)
    assert [finding.level for finding in found(manager, "right")] == ["ok"] * 3
    assert not found(manager, "gpuplan may not")


def test_the_releases_rights_still_start_a_job_and_scale_a_service(cluster, tmp_path):
    cluster.deploy("chat", 1)
    chat = CHAT | {"min_gpus": 6, "max_gpus": 6, "apply": True}
    config = cluster.configure(tmp_path, services=[chat], schedule={"poll_seconds": 0.3})
    cluster.grant_from(RELEASED)
    manager = Kubernetes(Settings.load(config))
    assert {finding.level for finding in until(lambda: found(manager, "watch pods"))} == {"warning"}
    assert {finding.level for finding in until(lambda: found(manager, "create events"))} == {"warning"}
    assert "error" not in {finding.level for finding in manager.check()}

    with closing(EventLoop(config)) as loop:

        def poll():
            loop.tick()
            began = time.monotonic()
            loop.wait()
            assert time.monotonic() - began >= 0.29  # No refused watch passes for a change.

        until(lambda: (poll(), sum(cluster.gpus_of("chat").values()) == 6)[1])
        cluster.submit("a", 8)  # By now, the loop has tried to watch.
        until(lambda: (poll(), sum(cluster.gpus_of("a").values()) == 8)[1])
        poll()
        with patch.object(
            KubernetesApi, "_request", autospec=True, side_effect=KubernetesApi._request
        ) as sent:
            for _ in range(5):
                poll()
    # A quiet poll lists the nodes once. A new step may add a cycle, and a new minute one refused watch.
    queries = [call.args[4] for call in sent.call_args_list if call.args[2] == "/api/v1/nodes"]
    assert 5 <= len(queries) <= 15 and sum("watch" in query for query in queries) <= 1
    assert not cluster.call("GET", "/api/v1/events", query={"fieldSelector": "source=gpuplan"})["items"]


def test_checks_name_a_rival_queue_and_a_missing_deployment(cluster, manage):
    cluster.define("scheduling.volcano.sh", "PodGroup")
    manager = manage(services=[CHAT])
    assert [finding.level for finding in until(lambda: found(manager, "Volcano is installed"))] == ["warning"]
    assert [finding.level for finding in found(manager, "no Deployment default/chat")] == ["error"]


def test_checks_compare_the_kinds_with_the_definitions(cluster, manage, reference_data):
    crds.install(cluster, reference_data, "jobset")
    cluster.define("kubeflow.org", "MPIJob", "v1")
    manager = manage(kubernetes={"kinds": ["Job", "Pod", "MPIJob", "PyTorchJob"]})
    until(lambda: found(manager, "only of"))
    assert [(finding.level, finding.what) for finding in found(manager, "switched on")] == [
        (
            "error",
            "MPIJob is switched on, but the cluster has no MPIJob of kubeflow.org/v2beta1, "
            "only of kubeflow.org/v1.",
        ),
        ("error", "PyTorchJob is switched on, but the cluster has no PyTorchJob of kubeflow.org/v1."),
    ]
    assert [finding.level for finding in found(manager, "also has JobSet, which")] == ["ok"]
    assert not found(manage(kubernetes={"kinds": ["JobSet"]}), "JobSet")


def test_checks_lead_to_working_with_kueue(cluster, manage, reference_data):
    def add_check(name, controller=CONTROLLER):
        create_for_all(cluster, CHECKS, name, {"controllerName": controller})

    crds.install(cluster, reference_data, "kueue")
    [suggestion] = until(lambda: found(manage(), "Kueue"))
    assert suggestion.level == "warning" and suggestion.fix.startswith("Add Kueue to kubernetes.kinds")

    kueue = {"kinds": ["Kueue"]}
    assert not found(manage(kubernetes=kueue, queues=SHADOW), "Kueue")
    manager = manage(kubernetes=kueue)
    add_check("another", "example.org/other")
    assert [finding.level for finding in found(manager, "AdmissionCheck")] == ["warning"]
    add_check("batch")
    assert [finding.level for finding in found(manager, "Kueue")] == ["ok"]
    add_check("bacth")
    [error] = found(manager, "AdmissionCheck")
    assert error.level == "error" and "bacth" in error.what and "wait for ever" in error.what


def test_doctor_names_a_queue_that_went_back_to_shadow_without_a_release(cluster, tmp_path):
    applied = Settings.load(cluster.configure(tmp_path))
    beat(writable_folder(applied.state_dir), "planner")
    note_applied(applied)
    config = cluster.configure(tmp_path, queues=SHADOW)
    said = gpuplan(config, "doctor").output
    assert "not handed back: batch" in said and "rbac.keepApplyFor" in said
    gpuplan(config, "release")
    gpuplan(config, "resume")
    assert "not handed back" not in gpuplan(config, "doctor").output


@pytest.mark.parametrize("command", ["doctor", "up", "release"])
def test_an_unknown_kind_is_a_clear_error(cluster, tmp_path, command):
    config = cluster.configure(tmp_path)
    config.write_text(config.read_text().replace("kubernetes:\n", "kubernetes:\n  kinds: [Job, TFJob]\n"))
    result = run(tmp_path, command)
    said = result.stdout + result.stderr
    assert result.returncode == 1 and "'TFJob' is not known; choose from Job, " in said
    assert "Traceback" not in said


def test_release_hands_back_from_the_last_good_kinds(cluster, tmp_path):
    cluster.submit("held", 4)
    config = cluster.configure(tmp_path)
    beat(writable_folder((settings := Settings.load(config)).state_dir), "planner")
    note_applied(settings)
    gpuplan(config, "doctor")  # Any command keeps a copy of the configuration.
    config.write_text(config.read_text().replace("kubernetes:\n", "kubernetes:\n  kinds: [Job, TFJob]\n"))
    result = gpuplan(config, "release")
    assert result.exit_code == 0 and "'TFJob' is not known" in result.output
    assert not cluster.job("held")["spec"]["suspend"]
