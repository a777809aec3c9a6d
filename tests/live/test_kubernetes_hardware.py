"""Slices, spot nodes, other vendors, claims and GPU taints, with the event loop on a real control plane."""

# ruff: noqa: F811

import time

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.manager import Kubernetes
from gpuplan.integrations.real_cluster import RealCluster
from tests.live.kubernetes_rig import DEPLOY, PODS, cluster, control_plane, until  # noqa: F401
from tests.live.test_kubernetes_runtime import plan  # noqa: F401

DRA = "/apis/resource.k8s.io/v1"
CLAIMS, TEMPLATES = (f"{DRA}/namespaces/default/resourceclaim{end}" for end in ("s", "templates"))
SAVES = {"checkpointable": True}
MIXED = {"nvidia.com/gpu": "2", "nvidia.com/mig-1g.10gb": "7"}


def add_node(cluster, name, resources, labels=None, taints=()):
    room = {"cpu": "64", "memory": "512Gi", "pods": "110", **resources}
    status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
    about = {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    spec = {"taints": [{"key": key, "value": "present", "effect": "NoSchedule"} for key in taints]}
    cluster.call("POST", "/api/v1/nodes", {"metadata": about, "spec": spec, "status": status})


def asking(resource, count):
    return [{"name": "main", "image": "work", "resources": {"limits": {resource: count}}}]


def machines(cluster, job):
    return sorted(pod["spec"]["nodeName"] for pod in cluster.pods(job) if pod["status"]["phase"] == "Running")


def observed(planner):
    return Kubernetes(Settings.load(planner.config), read_only=True).observe(time.time())


def test_the_shipped_example_starts_on_nodes_with_gkes_taint(cluster, plan):
    cluster.reset(nodes=())
    for name in ("n1", "n2", "n3"):
        add_node(cluster, name, {"nvidia.com/gpu": "8"}, taints=["nvidia.com/gpu"])
    cluster.kubectl("create", "-f", DEPLOY / "example-job.yaml")
    plan().run_until(lambda: list(cluster.gpus_of("fine-tune").values()) == [8, 8])


@pytest.mark.parametrize("is_listed", [True, False])
def test_each_profile_of_a_mixed_machine_is_a_pool_of_its_own(cluster, plan, is_listed):
    cluster.reset(nodes=())
    add_node(cluster, "n1", MIXED, taints=["nvidia.com/gpu"])
    slices = {"name": "slices", "names": ["n1@1g.10gb"], "gpus": 7, "pool": "h100-1g.10gb"}
    planner = plan(nodes=[{"name": "whole", "names": ["n1"], "gpus": 2}, *[slices] * is_listed])
    cluster.submit("whole", 2)
    cluster.submit("greedy", 0, containers=asking("nvidia.com/mig-1g.10gb", 1), says={"gpu_memory_gb": 20})
    cluster.submit("six", 0, pods=6, containers=asking("nvidia.com/mig-1g.10gb", 1))
    planner.run_until(lambda: len(machines(cluster, "six") + machines(cluster, "whole")) == 7)
    assert dict(planner.starts()) == {"whole": {"n1": 2}, "six": {"n1@1g.10gb": 6}}
    assert (observed(planner).free_gpus(), observed(planner).warnings) == ({"n1": 0, "n1@1g.10gb": 1}, [])

    cluster.submit("two", 0, containers=asking("nvidia.com/mig-1g.10gb", 2))
    planner.tick()
    assert cluster.job("two")["spec"]["suspend"]
    cluster.finish("six")
    planner.run_until(lambda: machines(cluster, "two"))
    (ended,) = Kubernetes(Settings.load(planner.config)).ended_since(0)
    assert ended.nodes == {"n1@1g.10gb": 6}


def test_init_finds_slices_spot_nodes_and_other_vendors_and_jobs_start_on_each(cluster, plan, tmp_path):
    cluster.reset(nodes=())
    product, replicas = "nvidia.com/gpu.product", "nvidia.com/gpu.replicas"
    add_node(cluster, "mixed", MIXED, {product: "H100"})
    add_node(cluster, "single", {"nvidia.com/gpu": "14"}, {product: "A100-MIG-1g.5gb"})
    add_node(cluster, "timed", {"nvidia.com/gpu": "8"}, {product: "T4-SHARED", replicas: "4"})
    add_node(cluster, "renamed", {"nvidia.com/gpu.shared": "4"}, {product: "L4", replicas: "2"})
    add_node(
        cluster, "cheap", {"nvidia.com/gpu": "8"}, {product: "H100", "eks.amazonaws.com/capacityType": "SPOT"}
    )
    add_node(cluster, "amd", {"amd.com/gpu": "8"}, {"amd.com/gpu.product-name": "MI300X"}, ["amd.com/gpu"])
    path = tmp_path / "found.yaml"
    command = ["init", "kubernetes", "--kubeconfig", str(cluster.kubeconfig), "-c", str(path)]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    found = Settings.load(path)

    pools = {node.name: found.pool(node.pool) for node in found.cluster_nodes()}
    assert {node: (p.name, p.gpu_resource, p.gpu_share, p.spot) for node, p in pools.items()} == {
        "mixed": ("h100", None, None, None),
        "mixed@1g.10gb": ("h100-1g.10gb", "nvidia.com/mig-1g.10gb", None, None),
        "single": ("a100-mig-1g.5gb", None, None, None),
        "timed": ("t4-shared", None, 0.25, None),
        "renamed": ("l4-shared2", "nvidia.com/gpu.shared", 0.5, None),
        "cheap": ("h100-spot", None, None, True),
        "amd": ("mi300x", "amd.com/gpu", None, None),
    }
    planner = plan(**found.model_dump(mode="json", include={"nodes", "pools"}, exclude_defaults=True))
    cluster.submit("amd", 0, containers=asking("amd.com/gpu", 8))
    cluster.submit("renamed", 0, containers=asking("nvidia.com/gpu.shared", 1))
    cluster.submit("timed", 1, nodeSelector={product: "T4-SHARED"})
    cluster.submit("single", 1, nodeSelector={product: "A100-MIG-1g.5gb"})
    planner.run_until(
        lambda: all(machines(cluster, job) == [job] for job in ("amd", "renamed", "timed", "single"))
    )
    snapshot = observed(planner)
    assert ({node.name for node in snapshot.nodes}, snapshot.warnings) == (set(pools), [])


def give_notice(cluster, how):
    if how == "pod":
        target = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
        cluster.set_status(cluster.pods("saves")[0], conditions=[target])
    elif how == "cordon":
        cluster.kubectl("cordon", "cheap")
    else:
        cluster.kubectl("taint", "node", "cheap", f"{how}:NoSchedule")


@pytest.mark.parametrize("how", ["karpenter.sh/disrupted", "cordon", "pod"])
def test_a_spot_nodes_notice_stops_its_job_which_resumes_on_another(cluster, plan, how):
    cluster.reset(nodes=())
    labels = {"nvidia.com/gpu.product": "H100", "karpenter.sh/capacity-type": "spot"}
    add_node(cluster, "cheap", {"nvidia.com/gpu": "8"}, labels)
    planner = plan(nodes=[{"name": "gpu", "names": ["cheap"], "gpus": 8}], pools=[{"gpu_type": "H100"}])
    cluster.submit("saves", 8, says=SAVES)
    planner.run_until(lambda: machines(cluster, "saves") and planner.tick() is None)

    give_notice(cluster, how)
    planner.run_until(planner.stops)
    assert planner.actions[-1].reason.text == "Its spot node cheap is about to be taken away."
    until(lambda: not cluster.pods("saves"))
    assert not observed(planner).unplanned

    cluster.kubectl("cordon", "cheap")
    add_node(cluster, "fresh", {"nvidia.com/gpu": "8"}, labels)
    planner.run_until(lambda: machines(cluster, "saves") == ["fresh"])
    assert planner.stops() == ["saves"]


def test_a_cordon_of_a_node_that_is_not_spot_stops_nothing(cluster, plan):
    planner = plan()
    cluster.submit("saves", 8, says=SAVES)
    planner.run_until(lambda: machines(cluster, "saves"))
    cluster.kubectl("cordon", *machines(cluster, "saves"))
    snapshot = observed(planner)
    assert not snapshot.interrupted and [node.state for node in snapshot.nodes].count("drained") == 1


@pytest.fixture
def dra(cluster):
    """Two machines with four GPUs each, a stale slice of a third, and devices that are no GPUs."""

    def add_slice(name, machine, driver, count, generation=2):
        attributes = {"type": {"string": "gpu"}, "productName": {"string": "NVIDIA H100"}}
        devices = [{"name": f"gpu-{n}", "attributes": attributes} for n in range(count)]
        pool = {"name": machine, "generation": generation, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": machine, "pool": pool, "devices": devices}
        cluster.call("POST", f"{DRA}/resourceslices", {"metadata": {"name": name}, "spec": spec})

    cluster.reset(nodes=())
    for machine in ("n1", "n2"):
        add_node(cluster, machine, {}, taints=["nvidia.com/gpu"] * (machine == "n2"))
        add_slice(machine, machine, "gpu.nvidia.com", 4)
    add_slice("stale", "n1", "gpu.nvidia.com", 8, generation=1)
    add_slice("channels", "n1", "compute-domain.nvidia.com", 9)
    for name, driver in (("gpus", "gpu.nvidia.com"), ("channels", "compute-domain.nvidia.com")):
        spec = {"selectors": [{"cel": {"expression": f"device.driver == '{driver}'"}}]}
        cluster.call("POST", f"{DRA}/deviceclasses", {"metadata": {"name": name}, "spec": spec})
    yield cluster
    cluster.reset()
    for path in (CLAIMS, TEMPLATES, f"{DRA}/resourceslices", f"{DRA}/deviceclasses"):
        cluster.call("DELETE", path)


def claim_of(device_class, count):
    return {
        "devices": {"requests": [{"name": "r", "exactly": {"deviceClassName": device_class, "count": count}}]}
    }


def claiming(**entry):
    containers = [{"name": "main", "image": "work", "resources": {"claims": [{"name": "c"}]}}]
    return {"containers": containers, "resourceClaims": [{"name": "c", **entry}]}


def run_pod(cluster, name, claim):
    about = {"name": name, "labels": {"app": name}}
    cluster.call("POST", PODS, {"metadata": about, "spec": claiming(resourceClaimName=claim)})
    until(lambda: machines(cluster, name))


def test_claimed_gpus_are_counted_once_and_a_job_that_claims_is_planned(dra, plan):
    planner = plan(nodes=[{"name": "gpu", "names": ["n1", "n2"], "gpus": 4}])
    dra.call("POST", CLAIMS, {"metadata": {"name": "shared"}, "spec": claim_of("gpus", 2)})
    dra.call("POST", CLAIMS, {"metadata": {"name": "channel"}, "spec": claim_of("channels", 1)})
    for name, claim in (("first", "shared"), ("second", "shared"), ("linked", "channel")):
        run_pod(dra, name, claim)
    assert observed(planner).free_gpus() == {"n1": 2, "n2": 4}

    dra.call("POST", TEMPLATES, {"metadata": {"name": "three"}, "spec": {"spec": claim_of("gpus", 3)}})
    for job in ("a", "b"):
        dra.submit(job, 0, **claiming(resourceClaimTemplateName="three"))
    planner.run_until(lambda: machines(dra, "a") == ["n2"])
    assert planner.starts() == [("a", {"n2": 3})]
    (made,) = dra.pods("a")[0]["status"]["resourceClaimStatuses"]
    allocation = dra.call("GET", f"{CLAIMS}/{made['resourceClaimName']}")["status"]["allocation"]
    assert [result["pool"] for result in allocation["devices"]["results"]] == ["n2"] * 3

    dra.finish("a")
    planner.run_until(lambda: machines(dra, "b") == ["n2"])
    assert [(a.job.id, a.nodes) for a in Kubernetes(Settings.load(planner.config)).ended_since(0)] == [
        ("default/a", {"n2": 3})
    ]


def test_a_job_that_cannot_be_stopped_stays_off_spot_and_is_told_if_it_fits_nowhere_else(cluster, plan):
    cluster.kubectl("label", "node", "n2", "n3", "cloud.google.com/gke-spot=true")
    planner = plan()
    cluster.submit("first", 8)
    cluster.submit("wide", 8, pods=2)
    cluster.submit("saves", 8, pods=2, says=SAVES)
    planner.run_until(lambda: machines(cluster, "first") and len(machines(cluster, "saves")) == 2)
    assert dict(planner.starts()) == {"first": {"n1": 8}, "saves": {"n2": 8, "n3": 8}}
    assert list(observed(planner).unplanned) == ["default/wide"]
    planner.run_until(lambda: "fits only on spot nodes" in cluster.kubectl("describe", "job", "wide").stdout)


def test_maintenance_of_a_machine_covers_its_slices(cluster, plan):
    cluster.reset(nodes=())
    add_node(cluster, "n1", MIXED)
    window = {"name": "fans", "start": "2100-01-01T00:00Z", "end": "2100-01-02T00:00Z", "nodes": ["n1"]}
    planner = plan(nodes=[{"name": "whole", "names": ["n1"], "gpus": 2}], maintenance=[window])
    (closed,) = RealCluster(Settings.load(planner.config), read_only=True).observe(time.time()).maintenance
    assert closed.nodes == ("n1", "n1@1g.10gb")
