"""The Helm chart, with the real helm on a real control plane. No kubelet runs its pod.

The ServiceMonitor's definition is a minimal stand-in, which knows only the fields that the chart should use.
"""

# ruff: noqa: F811

import json
import os
import socket
import subprocess
import sys
from base64 import b64decode
from contextlib import closing
from pathlib import Path
from threading import Thread

import httpx
import pytest
import uvicorn
import yaml
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.loop import EventLoop
from gpuplan.integrations.kubernetes import rights
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.kubernetes.resources import Right
from gpuplan.model.errors import InputError
from gpuplan.model.snapshot import ScaleService, StartJob
from gpuplan.storage.state_folder import beat, note_applied, writable_folder
from gpuplan.web.app import create_app
from tests.docs.pages import blocks
from tests.integrations.kubernetes.test_rights import granted_by
from tests.live import crds
from tests.live.kubernetes_rig import (  # noqa: F401
    BIN,
    CHART,
    DEPLOY,
    RELEASED,
    cluster,
    control_plane,
    until,
)

GUIDE, KUEUE_GUIDE = "docs/guides/kubernetes.md", "docs/guides/kueue.md"
CHAT = {"name": "chat", "deployment": "default/chat", "replica_gpus": 2, "max_gpus": 4, "swap_cap": 4}
APPLIED = {"queues": [{"name": "batch", "apply": True}], "services": [CHAT | {"apply": True}]}
SHADOW = {"queues": [{"name": "batch"}], "services": [CHAT]}
EVERY_KIND = {
    "kubernetes": {"kinds": list(rights.of_workloads())},
    "queues": [{"name": "batch", "apply": True}, {"name": "trial"}],
    "services": [CHAT | {"name": kind, "kind": kind, "apply": True} for kind in rights.of_services()],
}
PASSWORD = {"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": {"name": "database", "key": "password"}}}
EVERYTHING = {
    "config": EVERY_KIND,
    "image": {"repository": "registry.example.org/gpuplan", "tag": "1"},
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccount": {"annotations": {"example.org/role": "planner"}},
    "env": [PASSWORD],
    "envFrom": [{"secretRef": {"name": "prometheus"}}],
    "service": {"port": 80, "annotations": {"example.org/owner": "ml"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "persistence": {"storageClass": "fast"},
    "admissionPolicy": {"enabled": True},
    "nodeSelector": {"pool": "system"},
    "tolerations": [{"key": "system", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
    "priorityClassName": "system-cluster-critical",
    "podAnnotations": {"example.org/note": "1"},
    "podLabels": {"team": "ml"},
    "extraVolumes": [{"name": "authority", "configMap": {"name": "authority"}}],
    "extraVolumeMounts": [{"name": "authority", "mountPath": "/etc/authority"}],
}
ROLES = [
    f"{kind}/gpuplan-{to}" for kind in ("clusterrole", "clusterrolebinding") for to in ("observe", "apply")
]
OF_A_RELEASE = "deployment,service,secret,configmap,serviceaccount,clusterrole,clusterrolebinding"


def fields(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture(scope="module")
def definitions(control_plane, reference_data):
    text = {"type": "string"}
    login = fields(type=text, credentials=fields(name=text, key=text))
    endpoint = fields(
        port=text, path=text, interval=text, honorLabels={"type": "boolean"}, authorization=login
    )
    selector = fields(matchLabels={"type": "object", "additionalProperties": text})
    spec = fields(jobLabel=text, selector=selector, endpoints={"type": "array", "items": endpoint})
    control_plane.define("monitoring.coreos.com", "ServiceMonitor", "v1", fields(spec=spec))
    crds.install(control_plane, reference_data, "kueue")


@pytest.fixture
def install(cluster):
    """Installs or upgrades the chart in place of the rig's own rights, under the restricted standard."""
    cluster.grant_from(DEPLOY)
    cluster.kubectl("-n", "gpuplan", "delete", "serviceaccount/gpuplan", *ROLES)

    def run(values, *more):
        path = cluster.write_values(values)
        return cluster.helm("upgrade", "--install", "gpuplan", CHART, "-n", "gpuplan", "-f", path, *more)

    yield run
    cluster.helm("uninstall", "gpuplan", "-n", "gpuplan", "--ignore-not-found")
    cluster.kubectl("delete", "priorityclass", "gpuplan-serving", "gpuplan-job", "--ignore-not-found")
    # The rig has no controller that would collect these, or take the claim's finalizer off.
    cluster.kubectl("-n", "gpuplan", "delete", "replicaset,pod,pvc", "--all", "--wait=false")
    cluster.kubectl(
        "-n", "gpuplan", "patch", "pvc/gpuplan", "-p", '{"metadata":{"finalizers":null}}', check=False
    )


def get(cluster, *what):
    return json.loads(cluster.kubectl("-n", "gpuplan", "get", *what, "-o", "json").stdout)


def rendered(cluster, values):
    return [each for each in yaml.safe_load_all(cluster.render(values)) if each]


def as_in_the_pod(cluster, folder):
    """The installed configuration and service account, with a state folder of the test's own."""
    document = yaml.safe_load(get(cluster, "configmap/gpuplan")["data"]["gpuplan.yaml"])
    assert document["state_dir"] == "/var/lib/gpuplan/state" and "kubeconfig" not in document["kubernetes"]
    document["state_dir"] = str(folder / "state")
    document["kubernetes"]["kubeconfig"] = str(cluster.login("gpuplan"))
    (path := folder / "installed.yaml").write_text(yaml.safe_dump(document))
    return path


def gpuplan(config, *arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "-c", str(config)], catch_exceptions=False)


def shown(page, language, words):
    """The page's block that has these words. The rig's pods run only in the namespace `default`."""
    [block] = [each for each in blocks(page, language) if words in each]
    return block.replace("serving/chat", "default/chat").replace("-n serving", "-n default")


def shell(cluster, folder, script):
    """Run a guide's commands as the cluster's administrator, in a folder that has `deploy`."""
    if not (folder / "deploy").exists():
        (folder / "deploy").symlink_to(DEPLOY.parent)
    path = os.pathsep.join(map(str, [BIN, Path(sys.executable).parent, os.environ["PATH"]]))
    env = {"PATH": path, "HOME": folder, "KUBECONFIG": cluster.folder / "admin.kubeconfig"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_everything_is_accepted_and_installs_upgrades_and_uninstalls(cluster, definitions, install, tmp_path):
    linted = cluster.helm("lint", "--strict", CHART, "--values", cluster.write_values(EVERYTHING))
    assert linted.stderr == ""
    (tmp_path / "all.yaml").write_text(cluster.render(EVERYTHING))
    checked = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", tmp_path / "all.yaml")
    assert checked.stderr == "" and "servicemonitor.monitoring.coreos.com/gpuplan created" in checked.stdout

    installed = install(EVERYTHING)
    assert installed.stderr == "" and "rights to apply to batch" in installed.stdout
    [pod] = until(lambda: get(cluster, "pods")["items"])
    assert [each["args"] for each in pod["spec"]["containers"]] == [["up"], ["watchdog"]]
    assert pod["spec"]["hostname"] == "gpuplan" and PASSWORD in pod["spec"]["containers"][0]["env"]
    [check] = get(cluster, "admissionchecks")["items"]
    assert (check["metadata"]["name"], check["spec"]["controllerName"]) == ("batch", "gpuplan/planner")

    token, template = (
        get(cluster, "secret/gpuplan")["data"],
        get(cluster, "deploy/gpuplan")["spec"]["template"],
    )
    assert "taken away its rights" in install(EVERYTHING | {"config": SHADOW}).stdout
    assert get(cluster, "secret/gpuplan")["data"] == token
    assert get(cluster, "deploy/gpuplan")["spec"]["template"] == template  # The planner is not restarted.
    assert not get(cluster, "admissionchecks")["items"]

    cluster.helm("uninstall", "gpuplan", "-n", "gpuplan")
    left = get(cluster, f"{OF_A_RELEASE},servicemonitor,pvc", "-l", "app.kubernetes.io/instance=gpuplan")
    assert [each["kind"] for each in left["items"]] == ["PersistentVolumeClaim"]


def test_the_first_steps_work_and_shadow_can_change_nothing(cluster, install, tmp_path):
    cluster.deploy("chat", 2)
    cluster.submit("a", 4)
    steps = [
        line for line in shown(GUIDE, "sh", "gpuplan init").splitlines() if not line.startswith("docker")
    ]
    assert "only the rights to read" in shell(cluster, tmp_path, "\n".join(steps))
    result = gpuplan(config := as_in_the_pod(cluster, tmp_path), "doctor")
    assert result.exit_code == 0 and "Service chat is Deployment default/chat" in result.output, result.output

    roles = get(cluster, "clusterroles", "-l", "app.kubernetes.io/instance=gpuplan")["items"]
    assert {right.verb for right in granted_by(roles)} <= {"get", "list", "watch"}
    config.write_text(config.read_text().replace("apply: false", "apply: true"))
    actions = [StartJob("default/a", {"n1": 4}), ScaleService("chat", {"n1": 2})]
    assert ["403" in refusal.reason for refusal in Kubernetes(Settings.load(config)).apply(actions)] == [
        True
    ] * 2
    assert cluster.job("a")["spec"]["suspend"] and cluster.replicas("chat") == 2


def test_the_guides_job_starts_and_its_service_is_scaled_and_released(cluster, install, tmp_path):
    cluster.reset(("gpu-1", "gpu-2"))
    cluster.deploy("chat", 1)
    install(values := yaml.safe_load(shown(GUIDE, "yaml", "config:")))
    shell(cluster, tmp_path, shown(GUIDE, "sh", "patch deployment"))
    values["config"]["services"][0]["apply"] = True
    install(values)
    (tmp_path / "job.yaml").write_text(shown(GUIDE, "yaml", "kind: Job"))
    cluster.kubectl("create", "-f", tmp_path / "job.yaml")
    with closing(EventLoop(config := as_in_the_pod(cluster, tmp_path))) as loop:
        until(lambda: (loop.tick(), cluster.gpus_of("fine-tune") and cluster.replicas("chat") > 1)[1], 120)
    assert "Started by gpuplan" in cluster.kubectl("describe", "job", "fine-tune").stdout
    assert "Service chat outranks the queued jobs" in gpuplan(config, "doctor").output
    assert gpuplan(config, "release").exit_code == 0 and cluster.replicas("chat") == 6

    # With gpuplan gone, a pod that replaces one of the job's keeps its gate.
    cluster.end_pod(cluster.pods("fine-tune")[0]["metadata"]["name"])
    [pod] = until(lambda: cluster.pods("fine-tune"), 60)
    assert pod["spec"]["schedulingGates"]
    shell(cluster, tmp_path, shown(GUIDE, "sh", "patch pod").replace("NAME", pod["metadata"]["name"]))
    assert "schedulingGates" not in cluster.pods("fine-tune")[0]["spec"]


def test_the_kueue_guide_adds_an_active_check_to_a_cluster_queue(cluster, definitions, install, tmp_path):
    install({"config": yaml.safe_load(shown(KUEUE_GUIDE, "yaml", "kinds:"))})
    queue = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "ClusterQueue", "metadata": {"name": "research"}}
    cluster.call("POST", "/apis/kueue.x-k8s.io/v1beta2/clusterqueues", queue | {"spec": {}})
    Kubernetes(Settings.load(as_in_the_pod(cluster, tmp_path))).observe(0)
    shell(cluster, tmp_path, shown(KUEUE_GUIDE, "sh", "patch clusterqueue"))
    strategy = get(cluster, "clusterqueue/research")["spec"]["admissionChecksStrategy"]
    assert strategy["admissionChecks"] == [{"name": "batch"}]


def test_a_queue_that_is_back_in_shadow_can_keep_the_rights_to_be_released(cluster, install, tmp_path):
    cluster.deploy("chat", 1)
    cluster.submit("held", 4)
    install({"config": APPLIED})
    applied = Settings.load(as_in_the_pod(cluster, tmp_path))
    beat(writable_folder(applied.state_dir), "planner")
    note_applied(applied)
    install({"config": SHADOW})
    result = gpuplan(as_in_the_pod(cluster, tmp_path), "release")
    assert result.exit_code == 1 and "403" in result.output
    install({"config": SHADOW, "rbac": {"keepApplyFor": ["batch", "chat"]}})
    assert gpuplan(as_in_the_pod(cluster, tmp_path), "release").exit_code == 0
    assert not cluster.job("held")["spec"]["suspend"] and cluster.replicas("chat") == 2


def test_the_chart_takes_over_the_volume_of_the_plain_manifests(cluster, install, tmp_path):
    cluster.grant_from(RELEASED)
    cluster.kubectl("apply", "-f", DEPLOY / "gpuplan.yaml")
    claim = get(cluster, "pvc/gpuplan")["metadata"]["uid"]
    (tmp_path / "values.yaml").write_text(cluster.write_values({"config": APPLIED}).read_text())
    shell(cluster, tmp_path, shown("docs/guides/upgrade.md", "sh", "existingClaim"))
    volumes = get(cluster, "deploy/gpuplan")["spec"]["template"]["spec"]["volumes"]
    assert {"name": "state", "persistentVolumeClaim": {"claimName": "gpuplan"}} in volumes
    assert get(cluster, "pvc/gpuplan")["metadata"]["uid"] == claim


@pytest.mark.parametrize("own_secret", [False, True])
def test_the_service_monitor_scrapes_the_real_server_and_nobody_else_can(
    control_plane, tmp_path, monkeypatch, own_secret
):
    values = {"config": SHADOW | {"web": {"port": 9000}}, "serviceMonitor": {"enabled": True}}
    if own_secret:
        values["apiToken"] = {"existingSecret": "mine", "key": "api"}
    made = {each["kind"]: each for each in rendered(control_plane, values)}
    if own_secret:
        assert "Secret" not in made
        secrets = {("mine", "api"): "a-token-of-the-users-own"}
    else:
        secrets = {("gpuplan", key): b64decode(text).decode() for key, text in made["Secret"]["data"].items()}

    # From the ServiceMonitor to the Service, the pod and the server's port.
    monitor, service, pod = (
        made["ServiceMonitor"]["spec"],
        made["Service"],
        made["Deployment"]["spec"]["template"],
    )
    [endpoint], [port], planner = monitor["endpoints"], service["spec"]["ports"], pod["spec"]["containers"][0]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "gpuplan" and endpoint["honorLabels"]
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert endpoint["port"] == port["name"]
    assert planner["ports"] == [{"name": port["targetPort"], "containerPort": 9000}]
    (tmp_path / "gpuplan.yaml").write_text(text := made["ConfigMap"]["data"]["gpuplan.yaml"])
    assert not any(secret in text for secret in secrets.values())
    settings = Settings.load(tmp_path / "gpuplan.yaml").model_copy(update={"state_dir": tmp_path / "state"})
    assert (settings.web.host, settings.web.port) == ("0.0.0.0", 9000)

    monkeypatch.delenv("GPUPLAN_API_TOKEN", raising=False)
    with pytest.raises(InputError, match="needs a token"):
        create_app(lambda: settings)
    for variable in planner["env"]:
        reference = variable["valueFrom"]["secretKeyRef"]
        monkeypatch.setenv(variable["name"], secrets[reference["name"], reference["key"]])
    # It has the guards of the rendered address, but listens only on loopback.
    server = uvicorn.Server(uvicorn.Config(create_app(lambda: settings), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := Thread(target=server.run, args=[[listener]], daemon=True)).start()
        url, host = (
            f"http://127.0.0.1:{listener.getsockname()[1]}{endpoint['path']}",
            {"Host": "gpuplan:9000"},
        )
        login = endpoint["authorization"]
        token = secrets[login["credentials"]["name"], login["credentials"]["key"]]
        try:
            scraped = httpx.get(url, headers=host | {"Authorization": f"{login['type']} {token}"}, timeout=60)
            refused = httpx.get(url, headers=host, timeout=60)
        finally:
            server.should_exit = True
            thread.join()
    assert (scraped.status_code, refused.status_code) == (200, 401)
    assert "gpuplan_database_up 1.0" in scraped.text


@pytest.mark.parametrize("kind", rights.of_workloads())
def test_a_kind_of_job_gets_its_own_rights_and_no_other_kinds(control_plane, kind):
    def granted(apply):
        config = {"kubernetes": {"kinds": [kind]}, "queues": [{"name": "batch", "apply": apply}]}
        return granted_by(rendered(control_plane, {"config": config}))

    always, own = rights.always(), rights.of_workloads()[kind]
    assert granted(False) == always.observe | own.observe
    assert granted(True) == always.observe | own.observe | always.apply | own.apply
    assert (Right("", "pods", "delete") in granted(True)) == (kind == "Pod")
    assert any(right.group == "ray.io" for right in granted(True)) == (kind == "RayJob")


@pytest.mark.parametrize("kind", rights.of_services())
def test_only_the_kind_of_an_applied_service_may_be_scaled(control_plane, kind):
    services = [service | {"apply": service["kind"] == kind} for service in EVERY_KIND["services"]]
    config = {"kubernetes": {"kinds": []}, "services": services}
    always, needs = rights.always(), rights.of_services()
    observe = always.observe.union(*(each.observe for each in needs.values()))
    assert (
        granted_by(rendered(control_plane, {"config": config})) == observe | always.apply | needs[kind].apply
    )


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"config": {"nodes": []}}, "Run `gpuplan init kubernetes`"),
        ({"config": {"kubernetes": {"kinds": ["TFJob"]}}}, "'TFJob' is not known; choose from Job, JobSet"),
        ({"config": {"services": [CHAT | {"kind": "Rollout"}]}}, "services[0].kind: 'Rollout' is not known"),
        ({"config": {"queues": [{"name": "batch", "apply": "false"}]}}, "want boolean"),
        (
            {"config": {"kubernetes": {"kinds": ["Kueue"]}, "queues": [{"name": "A b", "apply": True}]}},
            "'A b'",
        ),
        ({"config": {"web": {"host": "127.0.0.1"}}}, "the Service cannot reach"),
        ({"config": {"database": {"url": "postgresql://me:hunter2@db/gpuplan"}}}, "config.database holds"),
        (
            {"config": {"prometheus": {"url": "http://metrics", "password": "hunter2"}}},
            "config.prometheus holds",
        ),
        (
            {"config": {"prometheus": {"url": "http://metrics", "headers": {"X-Api-Key": "hunter2"}}}},
            "headers_env",
        ),
        ({"rbac": {"keepApplyFor": ["gone"]}}, "'gone' is in neither"),
        ({"servicemonitor": {"enabled": True}}, "'servicemonitor' not allowed"),
    ],
)
def test_wrong_values_fail_with_the_fix(control_plane, values, said):
    failed = control_plane.helm(
        "template", CHART, "--values", control_plane.write_values(values), check=False
    )
    assert failed.returncode == 1 and said in failed.stderr and "hunter2" not in failed.stderr
