"""A real control plane on loopback, with made-up nodes. A thread plays their kubelets.

gpuplan connects as the service account of the Helm chart, with just the rights that the chart grants for the
configuration under test.
"""

import json
import secrets
import socket
import subprocess
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import yaml

from gpuplan.config.connections import KubernetesSettings
from gpuplan.integrations.kubernetes import rights
from gpuplan.integrations.kubernetes.api import KubernetesApi, RejectedError
from gpuplan.model.errors import OutageError
from tests.live.crds import DEFINITIONS

ROOT = Path(__file__).parents[2]
BIN = ROOT / ".venv/kubernetes/bin"
DEPLOY = ROOT / "deploy/kubernetes"
CHART = ROOT / "deploy/helm/gpuplan"
RELEASED = ROOT / "tests/compatibility/release_0_1"
NODES = ("n1", "n2", "n3")
NODE_GROUP = {"name": "gpu", "names": list(NODES), "gpus": 8}
CLUSTER_ROLES = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
JOBS = "/apis/batch/v1/namespaces/default/jobs"
PODS = "/api/v1/namespaces/default/pods"
DEPLOYMENTS = "/apis/apps/v1/namespaces/default/deployments"
REPLICA_SETS = "/apis/apps/v1/namespaces/default/replicasets"
HPAS = "/apis/autoscaling/v2/namespaces/default/horizontalpodautoscalers"


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def pod_spec(gpus, image="work", **more):
    container = {"name": "main", "image": image, "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    return {"containers": [container], **more}


class ControlPlane:
    def __init__(self, folder):
        self.folder, self._processes = folder, {}
        with ExitStack() as probes:
            sockets = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
            self._port, self._etcd, self._peer = (probe.getsockname()[1] for probe in sockets)
        certify = "req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=test"
        command = ["openssl", *certify.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        self._admin = self.write_kubeconfig("admin", token)
        self.call = KubernetesApi(KubernetesSettings(kubeconfig=self._admin)).call

    def start(self):
        peer = f"http://127.0.0.1:{self._peer}"
        self._run(
            "etcd",
            f"--data-dir=etcd --unsafe-no-fsync --listen-client-urls=http://127.0.0.1:{self._etcd} "
            f"--advertise-client-urls=http://127.0.0.1:{self._etcd} --listen-peer-urls={peer} "
            f"--initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        self.start_api_server()

    def start_api_server(self):
        """Its clients start with it, as they would back off for long after an outage."""
        self._run(
            "kube-apiserver",
            f"--etcd-servers=http://127.0.0.1:{self._etcd} --secure-port={self._port} "
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none "
            "--tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens.csv "
            "--authorization-mode=RBAC --service-account-key-file=tls.key "
            "--service-account-signing-key-file=tls.key --service-account-issuer=test "
            "--service-cluster-ip-range=10.96.0.0/24 --watch-cache=false "
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        until(lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0, 90)
        client = f"--kubeconfig={self._admin} --leader-elect=false --secure-port=0"
        self._run("kube-scheduler", client)
        self._run(
            "kube-controller-manager",
            f"{client} --kube-api-qps=200 --kube-api-burst=400 --horizontal-pod-autoscaler-sync-period=1s "
            "--controllers=job,deployment,replicaset,statefulset,horizontalpodautoscaling,resourceclaim-controller",
        )

    def stop_api_server(self):
        self.stop("kube-controller-manager", "kube-scheduler", "kube-apiserver")

    def stop(self, *programs):
        for program in programs or list(self._processes):
            process = self._processes.pop(program)
            process.kill()
            process.wait()

    def kubectl(self, *arguments, check=True):
        command = [BIN / "kubectl", "--kubeconfig", self._admin, "--cache-dir", self.folder, *arguments]

        def run():
            done = subprocess.run(command, capture_output=True, text=True, timeout=60)
            # `kubectl wait` fails on a definition that is too new to have conditions.
            return ".status.conditions accessor error" not in done.stderr and done

        done = until(run)
        if check and done.returncode:
            error = subprocess.CalledProcessError(done.returncode, command, done.stdout, done.stderr)
            error.add_note(done.stderr)
            raise error
        return done

    def write_kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": "tls.crt"}
        document = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(yaml.safe_dump(document))
        return path

    def _run(self, program, flags):
        with (self.folder / f"{program}.log").open("a") as log:
            self._processes[program] = subprocess.Popen(
                [BIN / program, *flags.split()], cwd=self.folder, stdout=log, stderr=log
            )


class Cluster(ControlPlane):
    """Three nodes of 8 GPUs. A pod of the image "slow" never starts, and one of "stubborn" never stops."""

    def open(self):
        self.start()
        self._granted = None
        self.kubectl("create", "namespace", "gpuplan", "--save-config")
        # Until a test configures it, it may start Jobs and look at every kind of service.
        services = [{"name": kind, "kind": kind} for kind in rights.of_services()]
        self.grant({"queues": [{"name": "batch", "apply": True}], "services": services})
        self.kubeconfig = self.login("gpuplan")

    def login(self, namespace):
        """A kubeconfig for the service account gpuplan of that namespace."""
        token = self.kubectl("create", "token", "gpuplan", f"--namespace={namespace}").stdout.strip()
        return self.write_kubeconfig(namespace, token)

    def helm(self, *arguments, check=True):
        command = [BIN / "helm", "--kubeconfig", self._admin, *arguments]
        homes = {"HOME": self.folder, "KUBECACHEDIR": self.folder}
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=homes)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def write_values(self, values):
        """The chart's values as a file. The nodes are the rig's, unless they say otherwise."""
        config = {"nodes": [NODE_GROUP], **values.get("config", {})}
        (path := self.folder / "values.yaml").write_text(yaml.safe_dump(values | {"config": config}))
        return path

    def render(self, values, *more):
        path = self.write_values(values)
        return self.helm("template", "gpuplan", CHART, "--namespace=gpuplan", "--values", path, *more).stdout

    def grant(self, config, **values):
        """Give gpuplan the rights that the chart gives it for this configuration, and no others."""
        deciding = {key: config[key] for key in ("kubernetes", "queues", "services") if key in config}
        if (
            roles := self.render({"config": deciding, **values}, "--show-only=templates/rbac.yaml")
        ) != self._granted:
            (path := self.folder / "rbac.yaml").write_text(roles)
            self.kubectl("apply", "-f", path)
            if "gpuplan-apply" not in roles:  # As `helm upgrade` would.
                with suppress(RejectedError):
                    self.call("DELETE", f"{CLUSTER_ROLES}/gpuplan-apply")
            self._granted = roles

    def grant_from(self, folder):
        """Give it the rights of the plain manifests in that folder instead, until the next `grant`."""
        self.kubectl("apply", "-f", folder / "rbac.yaml", "-f", folder / "rbac-apply.yaml")
        self._granted = None

    def define(self, group, kind, version="v1alpha1", schema=None):
        """Install a stand-in for a definition. It takes anything, unless it has a `schema`."""
        schema = schema or {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        names = {"plural": f"{kind.lower()}s", "kind": kind}
        spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [served]}
        self.call(
            "POST", DEFINITIONS, {"metadata": {"name": (name := f"{names['plural']}.{group}")}, "spec": spec}
        )
        self.kubectl("wait", "--for=condition=Established", f"crd/{name}")

    def reset(self, nodes=NODES):
        self.call("DELETE", HPAS)
        until(self._empty_deployments)
        for path in (JOBS, DEPLOYMENTS, REPLICA_SETS, "/api/v1/nodes"):
            self.call("DELETE", path, {"propagationPolicy": "Background"})
        until(lambda: not self.call("DELETE", PODS, {"gracePeriodSeconds": 0})["items"])
        room = {"cpu": "64", "memory": "512Gi", "pods": "110", "nvidia.com/gpu": "8"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        for name in nodes:
            labels = {"kubernetes.io/hostname": f"host-{name}", "nvidia.com/gpu.product": "H100"}
            self.call(
                "POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}, "status": status}
            )

    def _empty_deployments(self):
        """Returns whether they are empty, as their controller sees them.

        It remakes a ReplicaSet if it hears of that deletion before the Deployment's, and no garbage collector
        runs to remove it. So a Deployment must want no pods before it goes.
        """
        deployments = self.call("GET", DEPLOYMENTS)["items"]
        for each in deployments:
            self.call("PATCH", f"{DEPLOYMENTS}/{each['metadata']['name']}", {"spec": {"replicas": 0}})
        return not any(
            each["spec"]["replicas"]
            or each["status"].get("replicas")
            or each["status"].get("observedGeneration") != each["metadata"]["generation"]
            for each in deployments
        )

    def configure(self, folder, **settings):
        document = {
            "nodes": [NODE_GROUP],
            "queues": [{"name": "batch", "apply": True}],
            **settings,
            "kubernetes": {"kubeconfig": str(self.kubeconfig), **settings.get("kubernetes", {})},
        }
        self.grant(document)
        (path := folder / "gpuplan.yaml").write_text(yaml.safe_dump(document))
        return path

    def submit(self, name, gpus, pods=1, queue="batch", says=None, job=None, **pod):
        metadata = {"name": name, "labels": {"gpuplan/queue": queue} if queue else {}}
        if says:
            metadata["annotations"] = {"gpuplan/job": says if isinstance(says, str) else json.dumps(says)}
        template = {"spec": pod_spec(gpus, restartPolicy="Never", **pod)}
        spec = {
            "suspend": True,
            "parallelism": pods,
            "completions": pods,
            "template": template,
            **(job or {}),
        }
        self.call("POST", JOBS, {"metadata": metadata, "spec": spec})

    def deploy(self, name, replicas, gpus=2, **pod):
        template = {"metadata": {"labels": {"app": name}}, "spec": pod_spec(gpus, **pod)}
        spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
        self.call("POST", DEPLOYMENTS, {"metadata": {"name": name}, "spec": spec})
        until(lambda: sum(self.gpus_of(name).values()) == replicas * gpus)

    def block_with_a_replica(self, name):
        """Put a stubborn replica on n1, which it likes best, and nearly fill the rest. Returns its name."""
        for node in ("n2", "n3"):
            self.call("POST", PODS, {"metadata": {"name": node}, "spec": pod_spec(6, nodeName=node)})
        n1 = {
            "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["host-n1"]}]
        }
        liking = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": n1}]}
        self.deploy(name, 1, image="stubborn", affinity={"nodeAffinity": liking})
        assert self.gpus_of(name) == {"n1": 2}
        return self.pods(name)[0]["metadata"]["name"]

    def job(self, name):
        return self.call("GET", f"{JOBS}/{name}")

    def replicas(self, name):
        return self.call("GET", f"{DEPLOYMENTS}/{name}")["spec"]["replicas"]

    def pods(self, owner):
        """Those that are neither over nor on their way out."""
        return [
            pod
            for pod in self.call("GET", PODS)["items"]
            if owner in map(pod["metadata"].get("labels", {}).get, ("job-name", "app"))
            and pod["status"]["phase"] in ("Pending", "Running")
            and "deletionTimestamp" not in pod["metadata"]
        ]

    def gpus_of(self, owner):
        """Where its pods really run."""
        gpus = Counter()
        for spec in (pod["spec"] for pod in self.pods(owner) if pod["status"]["phase"] == "Running"):
            gpus[spec["nodeName"]] += int(spec["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
        return dict(gpus)

    def finish(self, name):
        for pod in self.pods(name):
            self.set_status(pod, phase="Succeeded")
        until(lambda: "completionTime" in self.job(name)["status"])

    def end_pod(self, name):
        self.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})

    def set_status(self, pod, **status):
        self.call("PATCH", f"{PODS}/{pod['metadata']['name']}/status", {"status": status})

    def play_kubelets(self, over):
        while not over.wait(0.1):
            with suppress(OutageError):
                for pod in self.call("GET", PODS, query={"fieldSelector": "spec.nodeName!="})["items"]:
                    self._sync(pod)

    def _sync(self, pod):
        image, about = pod["spec"]["containers"][0]["image"], pod["metadata"]
        if about.get("deletionGracePeriodSeconds") and image != "stubborn":
            self.end_pod(about["name"])
        elif pod["status"]["phase"] == "Pending" and image != "slow":
            conditions = [*pod["status"].get("conditions", ()), {"type": "Ready", "status": "True"}]
            self.set_status(pod, phase="Running", conditions=conditions)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    rig, over = Cluster(tmp_path_factory.mktemp("kubernetes")), threading.Event()
    try:
        rig.open()
        threading.Thread(target=rig.play_kubelets, args=[over], daemon=True).start()
        yield rig
    finally:
        over.set()
        rig.stop()


@pytest.fixture
def cluster(control_plane):
    control_plane.reset()
    return control_plane
