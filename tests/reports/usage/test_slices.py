"""Slices of GPUs, from a user's file to the bill. All data is synthetic, and a GPU-hour costs 2."""

import json

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table, to_times
from gpuplan.ingest.utilization import UTILIZATION_COLUMNS
from gpuplan.model.services import DemandSample
from gpuplan.model.units import DAY, HOUR
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.sections import capacity, waste
from gpuplan.reports.usage.usage_table import usage_table
from tests.reports.usage.test_waste import START, amount, job, rows, trace

BEGAN, ENDED = "2026-03-02T08:00:00", "2026-03-02T18:00:00"
CARDS = {"name": "g", "names": ["g01"], "gpus": 3}
THREE_CARDS = {"nodes": [CARDS], "pools": [{"gpu_type": "A100-40GB", "price": 2}]}


def sacct(*gres, node="g01"):
    """A job of ten hours for each."""
    lines = [f"{n}|course|{BEGAN}|{BEGAN}|{ENDED}|{node}|cpu=1,{g}|COMPLETED" for n, g in enumerate(gres, 1)]
    return "\n".join(["JobID|Account|Submit|Start|End|NodeList|AllocTRES|State", *lines, ""])


def typed(gpu_type):
    return f"gres/gpu:{gpu_type}=1,gres/gpu=1"


def kubectl(resource, *more, has_pod=True):
    spec = {"containers": [{"resources": {"limits": {resource: "1"}}}]}
    done = {"type": "Complete", "status": "True", "lastTransitionTime": f"{ENDED}Z"}
    about = {"namespace": "course", "name": "lab", "uid": "1", "creationTimestamp": f"{BEGAN}Z"}
    status = {"startTime": f"{BEGAN}Z", "conditions": [done]}
    lab = {"kind": "Job", "metadata": about, "spec": {"template": {"spec": spec}}, "status": status}
    owned = {"ownerReferences": [{"controller": True, "uid": "1"}]}
    pod = {"kind": "Pod", "metadata": owned, "spec": spec | {"nodeName": "g01"}, "status": status}
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": [lab, *[pod] * has_pod, *more]})


def state_metrics(resource):
    began, ended = (pd.Timestamp(f"{time}Z").timestamp() for time in (BEGAN, ENDED))
    series = [
        ("container_resource_requests", {"resource": resource, "node": "g01"}, 1),
        ("container_resource_requests", {"resource": "rdma_hca", "node": "g01"}, 9),
        ("created", {}, began),
        ("start_time", {}, began),
        ("completion_time", {}, ended),
        ("owner", {}, 1),
        ("status_phase", {"phase": "Succeeded"}, 1),
    ]
    own = {"namespace": "course", "pod": "lab"}
    result = [
        {"metric": {"__name__": f"kube_pod_{name}", **own, **labels}, "values": [[ended, str(value)]]}
        for name, labels, value in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


@pytest.fixture
def bill(tmp_path, monkeypatch):
    """What the course pays for the day, and what the whole cluster costs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)

    def run(export, config=THREE_CARDS):
        (tmp_path / "gpuplan.yaml").write_text(yaml.safe_dump(config))
        (tmp_path / "export").write_text(export)
        for command in (
            "import export --time-zone UTC",
            "report --from 2026-03-02 --until 2026-03-03 --out r",
        ):
            result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
            assert result.exit_code == 0, result.output
        costs = pd.read_csv("r/cost_by_team.csv", index_col="payer")["cost"]
        return pytest.approx((costs.get("course", 0), costs["(total)"]), abs=0.011)

    return run


def test_six_slices_on_three_cards_are_not_billed_as_six_cards(bill):
    assert bill(sacct(*[typed("a100_3g.20gb")] * 6)) == (6 * 20 * 3 / 7, 144)
    nodes = pd.read_csv("r/hours_by_node.csv")
    assert list(nodes["node"]) == ["g01"]
    assert nodes.loc[0, "share_of_capacity"] == pytest.approx(6 * 10 * 3 / 7 / 72, abs=1e-3)


def test_cards_that_are_cut_up_whole_cost_what_whole_cards_do(bill):
    profiles = ["1g.10gb+me", "h100_1g.10gb", "nvidia_h100_2g.20gb", "3g.40gb", *["a30_1g.6gb"] * 4, "h100"]
    assert bill(sacct(*map(typed, profiles))) == (60, 144)


def test_a_job_with_a_whole_gpu_and_a_slice_pays_for_both(bill):
    assert bill(sacct("gres/gpu:a100=1,gres/gpu:a100_1g.5gb=1,gres/gpu=2")) == (20 + 20 / 7, 144)


@pytest.mark.parametrize("gres", [typed("a100_3g.20gb"), "gres/gpu=1"])
def test_a_configured_share_goes_before_the_profiles(bill, gres):
    halves = {"nodes": [CARDS | {"gpus": 6}], "pools": [{"gpu_share": 0.5, "price": 2}]}
    assert bill(sacct(*[gres] * 6), halves) == (60, 144)


def test_slices_are_billed_in_their_own_pool_at_its_price(bill):
    nodes = [CARDS, {"name": "s", "names": ["g01@1g.5gb"], "gpus": 7, "pool": "small"}]
    config = {"nodes": nodes, "pools": [{"price": 2}, {"name": "small", "price": 7}]}
    assert bill(sacct(typed("a100_1g.5gb"), typed("a100")), config) == (10 + 20, 144 + 7 * 24)


def test_slices_on_nodes_that_are_not_named_are_billed_with_their_type_of_card(bill):
    nodes = [{"name": name, "gpus": 1, "pool": name} for name in ("a", "h")]
    pools = [{"name": "a", "gpu_type": "A100", "price": 2}, {"name": "h", "gpu_type": "H200", "price": 7}]
    assert bill(sacct(typed("nvidia_h200_1g.18gb")), {"nodes": nodes, "pools": pools}) == (10, 9 * 24)


@pytest.mark.parametrize(("resource", "share", "asked"), [("shard", 0.25, 2), ("mps", 0.01, 50)])
def test_shards_are_billed_at_their_share_and_add_no_capacity(bill, resource, share, asked):
    nodes = [CARDS, {"name": "s", "names": [f"g01@{resource}"], "gpus": round(3 / share), "pool": "parts"}]
    pools = [{"price": 2}, {"name": "parts", "gpu_resource": resource, "gpu_share": share}]
    assert bill(sacct(f"gres/{resource}={asked}"), {"nodes": nodes, "pools": pools}) == (10, 144)


def test_shards_of_unknown_size_are_left_out(bill):
    assert bill(sacct("gres/shard=2", typed("a100"))) == (20, 144)


@pytest.mark.parametrize(
    "export",
    [
        kubectl("nvidia.com/mig-3g.20gb"),
        kubectl("nvidia.com/mig-3g.20gb", has_pod=False),
        state_metrics("nvidia_com_mig_3g_20gb"),
    ],
    ids=["kubectl", "no pods", "kube-state-metrics"],
)
def test_kubernetes_slices_are_billed_by_their_resource(bill, export):
    assert bill(export) == (20 * 3 / 7, 144)


@pytest.mark.parametrize(
    ("labels", "share"),
    [
        ({"nvidia.com/gpu.product": "A100-SXM4-40GB-MIG-1g.5gb"}, 1 / 7),
        ({"nvidia.com/gpu.product": "A100-SXM4-40GB-SHARED", "nvidia.com/gpu.replicas": "4"}, 1 / 4),
    ],
)
def test_an_exports_nodes_tell_what_the_plain_resource_was(bill, labels, share):
    status = {"allocatable": {"nvidia.com/gpu": str(round(3 / share))}}
    node = {"kind": "Node", "metadata": {"name": "g01", "labels": labels}, "spec": {}, "status": status}
    assert bill(kubectl("nvidia.com/gpu", node)) == (20 * share, 144)


@pytest.mark.parametrize(
    "export", [kubectl("amd.com/gpu"), state_metrics("amd_com_gpu")], ids=["kubectl", "metrics"]
)
def test_another_vendors_gpus_are_billed(bill, export):
    assert bill(export, THREE_CARDS | {"kubernetes": {"gpu_resource": "amd.com/gpu"}}) == (20, 144)


def quarters(jobs=(), samples=(), services=(), demand=()):
    """A day of two cards, each in four time slices."""
    settings = Settings(
        nodes=[{"name": "n", "gpus": 8}], pools=[{"price": 2, "gpu_share": 0.25}], services=services
    )
    used = pd.DataFrame(samples, columns=list(UTILIZATION_COLUMNS))
    used = used.assign(time=to_times(used["time"])).astype(UTILIZATION_COLUMNS)
    wanted = demand_table(DemandSample(START + n * HOUR, "chat", gpus) for n, gpus in enumerate(demand))
    holdings = pd.DataFrame([], columns=["time", "service", "gpus", "floor"])
    data = ReportData(
        settings, START, START + DAY, "UTC", job_table(jobs, [], START + DAY), wanted, holdings, used
    )
    return data, usage_table(data)


def test_waste_and_busy_hours_are_those_of_the_slice():
    jobs = [job("slow", 4, nodes={"n-0": 1}), job("broken", 8, nodes={"n-0": 1}, outcome="failed")]
    data, usage = quarters(jobs, trace("slow", [0] * 6 + [1] * 6))

    assert amount(waste.section(data, usage), "failures") == (2, 4)
    assert amount(waste.section(data, usage), "startup") == (0.25, 0.5)
    hours = capacity.section(data, usage)
    (node,) = rows(hours, "hours_by_node").to_dict("records")
    assert (node["capacity_gpu_hours"], node["allocated_gpu_hours"], node["busy_gpu_hours"]) == pytest.approx(
        (48, 3, 0.25)
    )
    assert hours.notes[1].startswith("Jobs held 3.0 GPU-hours as MIG slices, time slices or shards.")


def test_a_service_on_slices_pays_for_its_share():
    data, usage = quarters(services=[{"name": "chat", "max_gpus": 8, "swap_cap": 8}], demand=[4] * 25)

    assert usage.lines.set_index("use")["cost"].to_dict() == {"serving": 48, "above demand": 48}
    assert amount(waste.section(data, usage), "replicas") == (24, 48)
