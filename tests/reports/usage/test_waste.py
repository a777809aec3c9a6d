"""Each kind of waste, on a day of two 8-GPU nodes at 2 dollars a GPU-hour. All data is synthetic."""

import pandas as pd
import pytest

from gpuplan.config.cluster import PoolSettings
from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table, to_times
from gpuplan.ingest.utilization import UTILIZATION_COLUMNS
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.services import DemandSample
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.sections import waste
from gpuplan.reports.usage.sections.waste_by_placement import slices
from gpuplan.reports.usage.usage_table import usage_table

START = 20_000 * DAY
CHAT = {"name": "chat", "max_gpus": 8, "swap_cap": 8}


def job(id, hours, gpus=1, nodes=None, outcome="completed", name="train", **more):
    submission = JobSpec(id, gpus, submitted=START, team="vision", description={"name": name}, **more)
    return Attempt(submission, START, nodes or {}, ended=START + hours * HOUR, outcome=outcome)


def trace(id, busy, gpu="0", memory_gb=70.0, after_minutes=0, pod=""):
    """A sample at the end of every ten minutes."""
    owner = ("n-0", gpu, "", "lab" if pod else "", pod, id)
    times = (START + (after_minutes + 10 * (n + 1)) * MINUTE for n in range(len(busy)))
    return [(t, *owner, share, None, memory_gb, None, None) for t, share in zip(times, busy, strict=True)]


def report(jobs=(), samples=(), service=None, demand=(), held=(), floor=0, price=2):
    """`demand` and `held` have a value for each hour."""
    settings = Settings(
        step_minutes=60,
        nodes=[{"name": "n", "count": 2, "gpus": 8}],
        pools=[{"price": price, "gpu_type": "H100"}],
        services=[service] if service else [],
    )
    wanted = demand_table(DemandSample(START + n * HOUR, "chat", gpus) for n, gpus in enumerate(demand))
    steps = [(START + n * HOUR, "chat", gpus, floor) for n, gpus in enumerate(held)]
    holdings = pd.DataFrame(steps, columns=["time", "service", "gpus", "floor"])
    used = pd.DataFrame(samples, columns=list(UTILIZATION_COLUMNS))
    used = used.assign(time=to_times(used["time"])).astype(UTILIZATION_COLUMNS)
    ran = job_table(jobs, [], START + DAY)
    data = ReportData(settings, START, START + DAY, "UTC", ran, wanted, holdings, used)
    return waste.section(data, usage_table(data))


def rows(section, name):
    return next(table.rows for table in section.tables if table.name == name)


def amount(section, kind):
    found = [(f.gpu_hours, f.money) for f in section.findings if f.table == f"waste-{kind}"]
    return pytest.approx(found[0]) if found else None


def verdict(section, kind):
    return rows(section, "waste").set_index("kind").loc[kind, "found"]


def test_without_evidence_every_kind_is_unknown_and_none_is_zero():
    section = report()

    summary = rows(section, "waste")
    assert list(summary["found"]) == ["Unknown."] * 9
    assert summary[["gpu_hours", "cost"]].isna().all(axis=None)
    assert not section.findings


def test_a_reservation_is_waste_only_above_its_floor():
    # Of 8 held for 2 hours, 2 are wanted, 3 more are headroom, and 3 are waste.
    section = report(service=CHAT, demand=[2, 2], held=[8, 8], floor=5)

    assert amount(section, "reservation") == (6, 12)
    assert list(rows(section, "waste-headroom")["gpu_hours"]) == [6]


def test_gpus_that_a_job_ran_on_were_not_reserved():
    # A job on 12 of the 16 GPUs leaves the service 4 in the first hour. It has all 8 in the second.
    section = report([job("a", 1, 12)], service=CHAT, demand=[2, 2])

    assert amount(section, "reservation") == (2 + 6, 16)


def test_min_gpus_are_headroom_and_not_waste():
    section = report(service=CHAT | {"min_gpus": 8}, demand=[1] * 24)

    assert not section.findings
    assert list(rows(section, "waste-headroom")["gpu_hours"]) == [7 * 24]
    assert verdict(section, "Over-provisioned replicas") == "None found."


def test_replicas_are_sized_for_the_peak():
    # A peak of 3 GPUs needs 2 replicas of 2. The other 4 GPUs were never needed.
    section = report(service=CHAT | {"replica_gpus": 2}, demand=[1] * 23 + [3])

    assert amount(section, "replicas") == (4 * 24, 192)
    assert list(rows(section, "waste-replicas")["right_replicas"]) == [2]
    assert amount(section, "reservation") == (6 * 23 + 4, 284)


def test_an_idle_notebook_is_given_the_longest_timeout_that_saves_most():
    # Idle for 5 hours: 30 minutes would save 4.5, 60 minutes 4, and 120 minutes only 3, on each of 2 GPUs.
    busy = [0.6] * 6 + [0] * 30
    section = report([job("a", 6, 2, name="JupyterLab")], trace("a", busy) + trace("a", busy, gpu="1"))

    assert amount(section, "notebooks") == (8, 16)
    assert list(rows(section, "waste-timeouts")["gpu_hours"]) == pytest.approx([9, 8, 6, 2, 0])


def test_a_notebook_pod_needs_no_job():
    section = report(samples=trace("", [0] * 30, pod="jupyter-7"))

    assert amount(section, "notebooks") == (4, 8)
    assert list(rows(section, "waste-notebooks")["notebook"]) == ["lab/jupyter-7"]


def test_short_pauses_and_holes_in_the_samples_are_no_idle_notebook():
    samples = trace("a", [0.5, 0, 0, 0.5, 0, 0]) + trace("a", [0, 0, 0.5], after_minutes=180)

    assert verdict(report([job("a", 3.5, name="notebook")], samples), "Idle notebooks") == "None found."


def test_small_work_is_given_the_smallest_slice_with_its_memory_and_cores():
    # 12 GB and a fifth need 20 GB, and 25% busy needs two sevenths. A GPU holds three of those.
    section = report([job("a", 3)], trace("a", [0.25] * 18, memory_gb=12))

    assert list(rows(section, "waste-memory")["mig_slice"]) == ["2g.20gb"]
    assert amount(section, "memory") == (2, 4)


@pytest.mark.parametrize(("busy", "memory_gb"), [(0.9, 2), (0.1, 35)])
def test_work_that_needs_the_cores_or_the_memory_keeps_its_gpu(busy, memory_gb):
    section = report([job("a", 1)], trace("a", [busy] * 6, memory_gb=memory_gb))

    assert verdict(section, "Over-provisioned memory") == "None found."


@pytest.mark.parametrize(
    ("gpu_type", "smallest"),
    [("NVIDIA A100-SXM4-40GB", ["1g.5gb"]), ("a100", ["1g.10gb"]), ("H200", ["1g.18gb"]), ("L40S", [])],
)
def test_slices_depend_on_the_model(gpu_type, smallest):
    assert [part.name for part in slices(PoolSettings(gpu_type=gpu_type))[:1]] == smallest


def test_two_half_used_nodes_could_be_one():
    section = report([job("a", 3, nodes={"n-0": 4}), job("b", 2, nodes={"n-1": 4})])

    assert amount(section, "fragmentation") == (8 * 2, 32)


@pytest.mark.parametrize(("gpus", "service"), [(5, None), (4, CHAT)])
def test_nodes_that_jobs_or_services_need_cannot_be_emptied(gpus, service):
    section = report([job("a", 3, nodes={"n-0": 4}), job("b", 2, nodes={"n-1": gpus})], service=service)

    assert verdict(section, "Fragmentation") == "None found."


def test_failures_and_timeouts_are_lost_but_only_within_the_period():
    section = report([job("a", 1, 4, outcome="failed"), job("b", 30, outcome="timeout"), job("c", 1)])

    assert amount(section, "failures") == (4 + 24, 56)


def test_a_cancelled_job_has_not_failed():
    assert verdict(report([job("a", 1, outcome="cancelled")]), "Failed jobs") == "None found."


def test_a_start_up_gap_ends_with_the_first_work_on_any_gpu():
    samples = trace("a", [0, 0, 0, 0.9, 0, 0.9]) + trace("a", [0, 0, 0, 0, 0.9, 0.9], gpu="1")

    assert amount(report([job("a", 1, 2)], samples), "startup") == (2 * 0.5, 2)


def test_a_later_pause_is_no_start_up_gap():
    prompt, unseen = trace("a", [0.9, 0, 0, 0.9]), trace("b", [0, 0, 0.9], gpu="1", after_minutes=90)

    assert verdict(report([job("a", 1), job("b", 2)], prompt + unseen), "Start-up gaps") == "None found."


def test_each_added_replica_is_a_cold_start():
    # 1 + 2 replicas of 2 GPUs, a quarter of an hour each.
    section = report(service=CHAT | {"replica_gpus": 2, "warmup_minutes": 15}, held=[0, 2, 6, 4])

    assert amount(section, "cold-starts") == (1.5, 3)
    assert list(rows(section, "waste-cold-starts").loc[0, ["cold_starts", "from_zero"]]) == [3, 1]


def test_a_service_that_never_grows_has_no_cold_start():
    assert (
        verdict(report(service=CHAT | {"warmup_minutes": 15}, held=[4, 4, 2]), "Cold starts") == "None found."
    )


def test_cold_starts_without_a_warm_up_time_are_of_unknown_length():
    assert verdict(report(service=CHAT, held=[2, 4]), "Cold starts") == "Unknown."


def test_a_long_job_is_eligible_for_spot_at_its_whole_spend():
    section = report([job("a", 10, 2)])

    assert amount(section, "spot") == (20, 40)
    assert not section.findings[0].is_waste


def test_short_urgent_interactive_and_checkpointed_jobs_are_not_listed_for_spot():
    long = [job("b", 9, deadline=START + DAY), job("c", 9, name="jupyter"), job("d", 9, checkpointable=True)]

    assert not report([job("a", 3), *long]).findings


@pytest.mark.parametrize("price", [2, None])
def test_kinds_are_ranked_with_the_unknown_after_them_and_spot_last(price):
    section = report([job("a", 20, 8, outcome="failed")], service=CHAT, demand=[2, 2], price=price)

    summary = rows(section, "waste")
    assert list(summary["gpu_hours"].fillna(-1)) == [160, 12, *[-1] * 6, 160]
    assert [finding.money for finding in section.findings] == ([320, 24, 320] if price else [None] * 3)
