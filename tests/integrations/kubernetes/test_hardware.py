"""How nodes' labels and taints, and pods' claims, are read."""

import pytest

from gpuplan.config.settings import Settings
from gpuplan.integrations.kubernetes.api import RejectedError
from gpuplan.integrations.kubernetes.inventory import Inventory

CLUSTER = {"nodes": [{"name": "gpu", "names": ["n1"], "gpus": 2}], "kubernetes": {}}
TIMED = {"nvidia.com/gpu.product": "T4-SHARED", "nvidia.com/gpu.replicas": "4"}
SPOT = {"cloud.google.com/gke-spot": "true"}


def node(resources, labels=None, name="n1", **spec):
    status = {"allocatable": {"cpu": "8", **resources}, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels or {}}, "spec": spec, "status": status}


def pod(limits, status=None, **spec):
    about = {"name": "p", "namespace": "lab", "creationTimestamp": "2026-03-02T09:00:00Z"}
    spec = {"nodeName": "n1", "containers": [{"resources": {"limits": limits}}], **spec}
    return {"metadata": about, "spec": spec, "status": status or {}}


def inventory(settings=None, **objects):
    return Inventory(
        Settings.model_validate(CLUSTER | (settings or {})), lambda of: objects.get(of.plural, [])
    )


def pools(found):
    return {name: (each.pool, each.gpus) for name, each in found.nodes.working.items()}


def test_time_slices_carry_their_share_unless_the_pool_states_it():
    nodes = [node({"nvidia.com/gpu": "8"}, TIMED)]
    assert pools(inventory(nodes=nodes)) == {"n1@shared4": ("default@shared4", 8)}
    assert pools(inventory({"pools": [{"gpu_share": 0.25}]}, nodes=nodes)) == {"n1": ("default", 8)}


@pytest.mark.parametrize(
    ("label", "value", "unit"),
    [("gpu-partition-size", "1g.5gb", "1g.5gb"), ("max-shared-clients-per-gpu", "7", "shared7")],
)
def test_gkes_own_labels_tell_the_unit(label, value, unit):
    nodes = [node({"nvidia.com/gpu": "14"}, {f"cloud.google.com/gke-{label}": value})]
    assert pools(inventory(nodes=nodes)) == {f"n1@{unit}": (f"default@{unit}", 14)}


def test_sliced_nodes_stay_in_the_pool_of_a_service_and_a_count_of_slices_is_pointed_out():
    chat = {"name": "chat", "deployment": "lab/chat", "max_gpus": 8, "swap_cap": 8}
    settings = {"nodes": [{"name": "gpu", "names": ["n1"], "gpus": 8}], "services": [chat]}
    found = inventory(settings, nodes=[node({"nvidia.com/gpu": "8"}, TIMED)])
    assert pools(found) == {"n1@shared4": ("default", 8)}
    assert found.nodes.warnings[0].endswith("give the pool 'default' a gpu_share of 0.25.")


@pytest.mark.parametrize(("listed", "is_wrong"), [(8, True), (2, False)])
def test_a_count_of_slices_is_pointed_out_in_a_pool_with_no_service_too(listed, is_wrong):
    settings = {"nodes": [{"name": "gpu", "names": ["n1"], "gpus": listed}]}
    found = inventory(settings, nodes=[node({"nvidia.com/gpu": "8"}, TIMED)])
    assert ["gpu_share of 0.25" in warning for warning in found.nodes.warnings] == [True] * is_wrong


def test_a_machines_nodes_share_its_cpus():
    mixed = node({"nvidia.com/gpu": "2", "nvidia.com/mig-3g.40gb": "2"})
    tool, sliced = pod({"cpu": "1"}), pod({"cpu": "4", "nvidia.com/mig-3g.40gb": "1"})
    found = inventory(nodes=[mixed], pods=[tool, sliced])
    left = found.nodes.left_beside([tool])
    assert {each.name: each.cpus for each in left} == {"n1": 3, "n1@3g.40gb": 7}


def test_a_warning_names_the_configured_resource():
    found = inventory({"kubernetes": {"gpu_resource": "amd.com/gpu"}}, nodes=[node({"nvidia.com/gpu": "2"})])
    assert found.nodes.warnings == ["Kubernetes node n1 is not ready, or offers no amd.com/gpu."]


def test_an_unlisted_node_joins_the_pool_of_its_type_that_is_as_spot_as_it_is():
    settings = {
        "nodes": [{"name": name, "gpus": 2, "pool": name} for name in ("own", "cheap")],
        "pools": [{"name": "own", "gpu_type": "L4"}, {"name": "cheap", "gpu_type": "L4", "spot": True}],
    }
    typed, two = {"nvidia.com/gpu.product": "L4"}, {"nvidia.com/gpu": "2"}
    found = inventory(settings, nodes=[node(two, typed, "a"), node(two, typed | SPOT, "b")])
    assert (pools(found), found.nodes.spot) == ({"a": ("own", 2), "b": ("cheap", 2)}, {"b"})


@pytest.mark.parametrize(("spot", "interrupted"), [(None, {"n1"}), (False, set())])
def test_a_notice_drains_a_node_and_leaves_it_eligible(spot, interrupted):
    taints = [{"key": "aws-node-termination-handler/spot-itn", "effect": "NoSchedule"}]
    nodes = inventory(
        {"pools": [{"spot": spot}]}, nodes=[node({"nvidia.com/gpu": "2"}, SPOT, taints=taints)]
    ).nodes
    assert nodes.interrupted == interrupted
    assert [each.state for each in nodes.eligible(pod({"nvidia.com/gpu": "1"})["spec"], "lab")] == ["drained"]


@pytest.mark.parametrize(
    ("reason", "phase"), [("PreemptionByScheduler", "Running"), ("TerminationByKubelet", "Failed")]
)
def test_a_preempted_pod_or_one_that_is_long_over_is_no_notice(reason, phase):
    status = {
        "phase": phase,
        "conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}],
    }
    found = inventory(
        nodes=[node({"nvidia.com/gpu": "2"}, SPOT)], pods=[pod({"nvidia.com/gpu": "1"}, status)]
    )
    assert not found.nodes.interrupted


def with_devices(request, resources=None):
    """Two whole GPUs and a slice, and a pod that makes this request."""
    kinds = [{"type": "gpu"}, {"type": "gpu"}, {"type": "vfio"}, {"type": "mig", "profile": "1g.10gb"}]
    devices = [
        {"name": f"d{n}", "attributes": {key: {"string": text} for key, text in kind.items()}}
        for n, kind in enumerate(kinds)
    ]
    spec = {
        "driver": "gpu.nvidia.com",
        "nodeName": "n1",
        "pool": {"name": "n1", "generation": 1},
        "devices": devices,
    }
    chosen = "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{}'"
    classes = [
        {"metadata": {"name": kind}, "spec": {"selectors": [{"cel": {"expression": chosen.format(kind)}}]}}
        for kind in ("gpu", "mig")
    ]
    template = {
        "metadata": {"namespace": "lab", "name": "t"},
        "spec": {"spec": {"devices": {"requests": [request]}}},
    }
    found = inventory(
        nodes=[node(resources or {})],
        resourceslices=[{"metadata": {"name": "s"}, "spec": spec}],
        deviceclasses=classes,
        resourceclaimtemplates=[template],
    )
    return found, pod({}, resourceClaims=[{"name": "c", "resourceClaimTemplateName": "t"}])


@pytest.mark.parametrize(
    ("asked", "gpus", "where"),
    [
        ({"exactly": {"deviceClassName": "mig"}}, 1, "n1@1g.10gb"),
        ({"exactly": {"deviceClassName": "gpu", "allocationMode": "All"}}, 2, "n1"),
        ({"firstAvailable": [{"deviceClassName": "nic"}, {"deviceClassName": "gpu", "count": 2}]}, 2, "n1"),
    ],
)
def test_a_claim_is_planned_on_the_unit_that_it_selects(asked, gpus, where):
    found, claiming = with_devices(asked)
    assert (found.gpus_of(claiming), found.nodes.of(claiming)) == (gpus, where)
    assert [each.name for each in found.nodes.eligible(claiming["spec"], "lab")] == [where]


def test_monitoring_takes_no_gpu_and_gpus_that_are_offered_in_two_ways_count_once():
    found, watching = with_devices(
        {"exactly": {"deviceClassName": "gpu", "adminAccess": True}}, {"nvidia.com/gpu": "2"}
    )
    assert found.gpus_of(watching) == 0
    assert pools(found) == {"n1": ("default", 2), "n1@1g.10gb": ("default@1g.10gb", 1)}


@pytest.mark.parametrize("has_claims", [False, True])
def test_without_the_right_to_read_claims_all_else_works(has_claims):
    claims = {"resourceClaims": [{"name": "c", "resourceClaimName": "c"}]} if has_claims else {}
    objects = {"nodes": [node({"nvidia.com/gpu": "2"})], "pods": [pod({"nvidia.com/gpu": "1"}, **claims)]}

    def read(resource):
        if resource.plural not in objects:
            raise RejectedError(403, "forbidden")
        return objects[resource.plural]

    found = Inventory(Settings.model_validate(CLUSTER), read)
    assert (pools(found), found.gpus_of(objects["pods"][0])) == ({"n1": ("default", 2)}, 1)
    assert ["lacks the right to list" in warning for warning in found.nodes.warnings] == [True] * has_claims
