import json
from dataclasses import replace
from typing import get_args

import pytest

from gpuplan.config.cluster import Baseline
from gpuplan.model.cluster import Maintenance
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import ServiceState, Snapshot
from gpuplan.model.units import HOUR, MINUTE, iso
from gpuplan.reports.usage.baseline_waits import baseline_of
from gpuplan.reports.usage.loans import GpuHolders, lent_between, loans_of
from gpuplan.simulation.policies import POLICIES
from gpuplan.storage.control import INSTALLATION, Loan, RecordedRun, note_control
from gpuplan.storage.database import open_database
from tests.reports.usage.test_report import MARCH, cluster, report, store

CHAT = {"name": "chat", "max_gpus": 4, "swap_cap": 4, "deployment": "web/chat", "apply": True}


def at(hour):
    return MARCH + hour * HOUR


def site(folder, **changes):
    """One node of 8 GPUs, of which chat has 4 at its peak. A GPU-hour costs 2 until 04:00, and then 3."""
    pool = {"price": 3, "earlier_prices": [{"until": iso(at(4)), "price": 2}]}
    usual = {"pools": [pool], "services": [CHAT | {"warmup_minutes": 6}], "kubernetes": {}}
    return cluster(folder, **usual | changes)


def job(name, gpus, submitted, started, ended, outcome="completed", number=0, **more):
    spec = JobSpec(name, gpus, submitted=at(submitted), **more)
    return Attempt(spec, at(started), {"n-0": gpus}, number, at(ended), outcome)


def lent_now(settings, snapshot, mode):
    return loans_of(settings, GpuHolders.of(settings, snapshot, mode), snapshot)


def operate(settings, jobs, modes, held=lambda hour: 1 if hour <= 6 else 4, demand=lambda hour: 1):
    """Store a cycle for each half hour of `modes`, which sees what has run since the one before."""
    samples = [DemandSample(at(n / 2), "chat", demand(n / 2)) for n in range(24)] if demand else []
    store(settings, *jobs, demand=samples)
    with open_database(settings) as engine:
        for (first, last), mode in modes.items():
            for hour in (n / 2 for n in range(2 * first, 2 * last + 1)):
                running = [attempt for attempt in jobs if attempt.started < at(hour) <= attempt.ended]
                holdings = {"chat": {"n-0": held(hour)}}
                snapshot = Snapshot(at(hour), settings.cluster_nodes(), [], running, holdings)
                loans = {INSTALLATION: Loan(mode == "apply"), **lent_now(settings, snapshot, mode)}
                lent = {name: loan.lent * HOUR / 2 for name, loan in loans.items()}
                note_control(engine, settings, "real", at(hour), loans, lent)


def half_day(settings, start=0):
    return report(settings, start=iso(at(start)), until=iso(at(12)))


def rows(written, name):
    return written.tables[name].rows.to_dict("records")


BEFORE = [job("s", 4, 0, 0, 1), job("t", 3, 0, 1, 2)]
UNDER_GPUPLAN = [job("a", 4, 2, 2, 6), job("b", 2, 2, 2, 5), job("c", 1, 3, 5, 6)]
MODES = {(0, 2): "shadow", (2, 8): "apply", (8, 9): "shadow"}


def test_savings_agree_with_a_case_worked_out_by_hand(tmp_path):
    # gpuplan shadows until 02:00, applies until 08:00, is paused until 09:00, and is then not running.
    #
    #   From   chat holds  so frees  Jobs hold  Beyond the 4 beside its peak  Price
    #   02:00      1          3      a + b = 6              2                   2
    #   04:00      1          3      a + b = 6              2                   3
    #   05:00      1          3      a + c = 5              1                   3
    #   06:00      4          0          0                  0                   3
    #
    # chat wants 1 GPU, but 3 from 05:30 and 9 from 07:00 to 07:30. New replicas take 6 minutes to serve.
    settings = site(tmp_path)
    operate(
        settings, BEFORE + UNDER_GPUPLAN, MODES, demand=lambda h: 9 if h == 7 else 3 if 5.5 <= h < 7 else 1
    )
    written = half_day(settings)

    assert rows(written, "savings-lending") == [
        {
            "service": "chat",
            "applied_hours": 6,
            "lent_gpu_hours": pytest.approx(2 * 2 + 2 * 1 + 1 * 1),
            "worth": pytest.approx(2 * 2 * 2 + 2 * 1 * 3 + 1 * 1 * 3),
            "unused_gpu_hours": pytest.approx(3 * 4 - 7),
            # Only 4 of the 9 count, since no plan could serve more.
            "wanted_gpu_hours": pytest.approx(1 * 3.5 + 3 * 1.5 + 4 * 0.5 + 1 * 0.5),
            # It lacks 2 GPUs from 05:30 until the new replicas are warm at 06:06.
            "unserved_gpu_hours": pytest.approx(2 * 0.6),
            "basis": "measured",
        }
    ]
    # Only c waited, for 2 hours. Under first fit, a fills the 4 GPUs until 06:00, so b waits 4 and c 3.
    assert [list(row.values()) for row in rows(written, "savings-waits")] == [
        ["gpuplan", "measured", pytest.approx((0 + 0 + 2) / 3), 2, 2],
        ["first fit", "simulated", pytest.approx((0 + 4 + 3) / 3), 4, 4],
    ]
    assert written.sections[0].notes == [
        "gpuplan applied for 6.0 of the period's 12.0 hours. Nothing is credited for the rest: 3.0 in shadow "
        "mode or paused, and 3.0 with no record."
    ]
    assert [tuple(row.values())[:3] for row in rows(written, "savings")] == [
        ("Lent now", "unknown", "measured"),
        ("Lent", "7.0 GPU-hours", "measured"),
        ("Worth", "17 USD", "measured"),
        ("Demand unserved", "11.43%", "measured"),  # 1.2 of 10.5.
        ("Mean wait", "40 min", "measured"),
        ("Baseline's mean wait", "2.3 h", "simulated"),
    ]
    # s and t waited 0 and 1 hours, as they do under first fit.
    assert written.tables["savings-waits"].note.endswith(
        "0.50 h on average, and 0.50 h in a replay under first fit."
    )
    stored = json.loads((tmp_path / "out" / "savings-lending.json").read_text())
    assert stored["rows"][0]["lent_gpu_hours"] == 7


def test_a_period_takes_its_part_of_a_loan(tmp_path):
    operate(settings := site(tmp_path), UNDER_GPUPLAN, MODES)
    (chat,) = rows(half_day(settings, start=4.75), "savings-lending")
    assert (chat["lent_gpu_hours"], chat["worth"]) == pytest.approx((2 * 0.25 + 1, 1.5 * 3))


def test_a_later_change_to_the_peak_or_the_nodes_does_not_rewrite_what_was_lent(tmp_path):
    operate(site(tmp_path), UNDER_GPUPLAN, MODES)
    changed = site(tmp_path, nodes=[{"name": "n", "gpus": 64}], services=[CHAT | {"max_gpus": 32}])
    assert rows(half_day(changed), "savings-lending")[0]["lent_gpu_hours"] == pytest.approx(7)


@pytest.mark.parametrize(
    ("modes", "said"),
    [({(0, 9): "shadow"}, "was in shadow mode or paused"), ({}, "has no record of applying")],
)
def test_nothing_is_credited_unless_gpuplan_applied(tmp_path, modes, said):
    operate(settings := site(tmp_path), UNDER_GPUPLAN, modes)
    section = half_day(settings).sections[0]
    assert not section.tables
    assert section.notes[0].startswith(f"Nothing is credited to gpuplan, which {said} in this period.")


def test_nothing_is_credited_for_a_silence_between_cycles(tmp_path):
    operate(settings := site(tmp_path), UNDER_GPUPLAN, {(2, 3): "apply", (4, 5): "apply"})
    written = half_day(settings)
    assert rows(written, "savings-lending")[0]["lent_gpu_hours"] == pytest.approx(2 + 2)
    assert written.tables["savings-waits"].title == "Waits of the same 2 jobs"  # c came in the silence.


def test_a_service_in_shadow_earns_nothing_beside_an_applied_queue(tmp_path):
    settings = site(tmp_path, services=[CHAT | {"apply": False}], queues=[{"name": "q", "apply": True}])
    operate(settings, UNDER_GPUPLAN, MODES)
    tables = half_day(settings).tables
    assert "savings-lending" not in tables
    assert "savings-waits" in tables


def test_without_a_price_or_demand_the_figures_are_unknown_and_not_zero(tmp_path):
    operate(settings := site(tmp_path, pools=[]), UNDER_GPUPLAN, MODES, demand=None)
    figures = {row["figure"]: row["value"] for row in rows(half_day(settings), "savings")}
    assert (figures["Lent"], figures["Worth"], figures["Demand unserved"]) == (
        "7.0 GPU-hours",
        *["unknown"] * 2,
    )


@pytest.mark.parametrize(
    ("before", "warning"),
    [
        (
            [job("s", 4, 0, 1.5, 2)],
            "The simulator is far from the real waits: do not rely on the comparison.",
        ),
        # Really 5 hours on average and 3 when replayed, which is more than the gain of 1.67.
        (
            [job("s", 4, -20, -18, -12), job("t", 4, -20, -12, -11)],
            "The gain since, 1.7 h, is smaller than this error: do not rely on it.",
        ),
    ],
)
def test_a_replay_that_misses_the_real_waits_before_gpuplan_is_flagged(tmp_path, before, warning):
    operate(settings := site(tmp_path), before + UNDER_GPUPLAN, MODES)
    written = half_day(settings)
    assert warning in written.tables["savings-waits"].note
    assert rows(written, "savings")[-1]["remark"].endswith("do not rely on it")


def test_a_replay_with_no_earlier_waits_is_called_unchecked(tmp_path):
    operate(settings := site(tmp_path), UNDER_GPUPLAN, MODES)
    assert half_day(settings).tables["savings-waits"].note.startswith("The replay is unchecked")


def test_a_stopped_job_is_replayed_whole_and_its_lost_work_is_shown(tmp_path):
    # It runs for 2 hours, keeps 1.5 of them, and ends with 1 more from 05:00. So it waited 3 - 1.5 hours.
    # Under first fit it runs from 02:00 to 04:30, and the other job waits for that from 04:00.
    stopped = job("long", 4, 2, 2, 4, "preempted", checkpointable=True)
    again = job("long", 4, 2, 5, 6, number=1, checkpointable=True)
    operate(settings := site(tmp_path), [stopped, job("short", 4, 4, 4, 5), again], MODES)
    written = half_day(settings)
    means = [row["mean_wait_hours"] for row in rows(written, "savings-waits")]
    assert means == pytest.approx([(1.5 + 0) / 2, (0 + 0.5) / 2])
    assert {row["figure"]: row["value"] for row in rows(written, "savings")}["Work lost"] == "2.0 GPU-hours"


def test_jobs_that_the_baseline_could_never_run_are_left_out_and_counted(tmp_path):
    operate(settings := site(tmp_path), [job("wide", 7, 2, 2, 3), job("small", 1, 4, 4, 5)], MODES)
    written = half_day(settings)
    waits = written.tables["savings-waits"]
    assert rows(written, "savings")[-2]["remark"] == "of 1 job, leaving out 1 still waiting or too large"
    assert "leave out 1 job" in waits.note


@pytest.mark.parametrize("baseline", get_args(Baseline))
def test_every_baseline_can_be_the_sites(tmp_path, baseline):
    operate(settings := site(tmp_path, billing={"baseline": baseline}), BEFORE + UNDER_GPUPLAN, MODES)
    real, simulated = rows(half_day(settings), "savings-waits")
    assert simulated["scheduler"].lower() == POLICIES[baseline].title.lower()
    assert real["mean_wait_hours"] == pytest.approx(2 / 3)
    if baseline == "reactive":  # It lends too, so b need not wait for a.
        assert simulated["longest_wait_hours"] < 4


def test_the_default_baseline_is_what_the_manager_does(tmp_path):
    assert baseline_of(cluster(tmp_path, slurm={})) == "backfill"
    assert baseline_of(site(tmp_path)) == "first-fit"


def reservation(written):
    return next(finding for finding in written.findings if finding.table == "waste-reservation")


def test_lending_is_advised_only_for_a_service_that_gpuplan_does_not_scale(tmp_path):
    watched = site(tmp_path / "a", services=[CHAT | {"apply": False}])
    operate(watched, [], {(0, 12): "shadow"})
    assert "lend the rest" in reservation(half_day(watched)).remedy

    operate(site(tmp_path / "b"), [], {(3, 12): "apply"})
    for applies_now in (True, False):
        found = reservation(half_day(site(tmp_path / "b", services=[CHAT | {"apply": applies_now}])))
        assert found.remedy.startswith("gpuplan already scales chat")
        assert "lend" not in found.remedy
        assert "25% is from times when gpuplan did not scale them" in found.what


def loans(folder, services, held, by_jobs):
    settings = site(folder, nodes=[{"name": "n", "gpus": 16}], services=services)
    running = [Attempt(JobSpec("j", by_jobs, submitted=0), 0, {"n-0": by_jobs})]
    running.append(replace(running[0], nodes={"n-0": 1}, terminating=True))
    holdings = {name: {"n-0": gpus} for name, gpus in held.items()}
    return lent_now(settings, Snapshot(MINUTE, settings.cluster_nodes(), [], running, holdings), "apply")


@pytest.mark.parametrize(("by_jobs", "chat", "search"), [(3, 0, 0), (4, 0, 0), (8, 1, 3), (12, 2, 6)])
def test_services_share_the_credit_for_what_jobs_hold_beyond_their_peaks(tmp_path, by_jobs, chat, search):
    services = [CHAT, CHAT | {"name": "search", "max_gpus": 8}]
    found = loans(tmp_path, services, {"chat": 2, "search": 2}, by_jobs)
    assert [(loan.freed, loan.lent) for loan in found.values()] == [(2, chat), (6, search)]


def test_services_whose_peaks_overfill_their_pool_free_no_more_than_it_has(tmp_path):
    services = [CHAT | {"max_gpus": 16}, CHAT | {"name": "search", "max_gpus": 16}]
    found = loans(tmp_path, services, {"chat": 2, "search": 2}, by_jobs=4)
    assert [(loan.freed, loan.lent) for loan in found.values()] == [(6, 2), (6, 2)]


def test_what_a_service_in_shadow_leaves_free_is_not_lent_by_another(tmp_path):
    services = [CHAT, CHAT | {"name": "search", "max_gpus": 8, "apply": False}]
    found = loans(tmp_path, services, {"chat": 2, "search": 2}, by_jobs=11)
    assert found == {"chat": Loan(True, 4, 2, 2, 2, 1), "search": Loan(False, 8, 2, 2)}


def test_a_replica_without_a_node_is_held_but_does_not_serve(tmp_path):
    settings = site(tmp_path)
    snapshot = Snapshot(0, settings.cluster_nodes(), [], [], {"chat": {"n-0": 3}})
    snapshot = replace(snapshot, services={"chat": ServiceState(placed_gpus=2)})
    assert lent_now(settings, snapshot, "apply") == {"chat": Loan(True, peak=4, held=3, placed=2, freed=1)}


def occupancy(folder, hour, jobs, held=1, drained=(), peak=4, **more):
    """Of two nodes of 8 GPUs. chat is on n-0, and each job is its start and its GPUs by node."""
    settings = site(
        folder, nodes=[{"name": "n", "count": 2, "gpus": 8}], services=[CHAT | {"max_gpus": peak}]
    )
    nodes = [replace(n, state="drained") if n.name in drained else n for n in settings.cluster_nodes()]
    running = [Attempt(JobSpec(i, 1, submitted=at(0)), at(start), on) for i, (start, on) in jobs.items()]
    snapshot = Snapshot(at(hour), nodes, [], running, {"chat": {"n-0": held}}, **more)
    return GpuHolders.of(settings, snapshot, "apply")


def lent_hours(left, found, *records):
    return lent_between(left, found, records)["chat"] / HOUR


def window(start, end):
    return [Maintenance("work", at(start), at(end), ("n-1",))]


@pytest.mark.parametrize(
    ("closed", "on_n1", "lent"),
    [
        ({}, 0, 0),
        ({"drained": ["n-1"]}, 0, 2),
        ({"drained": ["n-1"]}, 5, 2),
        ({"maintenance": window(0, 9)}, 0, 2),
        ({"maintenance": window(0.75, 9)}, 0, 2 * 0.25),
        ({"maintenance": window(2, 9)}, 0, 0),
        ({"drained": ["n-0", "n-1"]}, 0, 2),  # Not all 3: chat might have kept the idle one.
    ],
)
def test_a_drained_nodes_idle_gpus_are_no_room_for_jobs(tmp_path, closed, on_n1, lent):
    jobs = {"a": (0, {"n-0": 6}), "b": (0, {"n-1": on_n1})}
    left, found = (occupancy(tmp_path, hour, jobs, **closed) for hour in (0, 1))
    assert lent_hours(left, found) == pytest.approx(lent)


FULL = {"a": (0, {"n-0": 7}), "b": (0, {"n-1": 8})}


@pytest.mark.parametrize(
    ("record", "again", "hours"),
    [
        ((0, 0, 0.5, "completed"), None, 0.5),
        ((0, 0.25, 0.5, "cancelled"), None, 0.25),
        ((0, 0, 1, "cancelled"), None, 0),  # It vanished, so nobody knows when.
        ((0.1, 0.2, 0.9, "completed"), None, 0),  # Another job of the same name.
        (None, None, 0),
        (None, 0.75, 0.25),
        ((0, 0, 0.5, "preempted"), 0.75, 0.75),
    ],
)
def test_a_job_counts_only_while_it_is_known_to_have_run(tmp_path, record, again, hours):
    later = {"b": FULL["b"]} | ({"a": (again, {"n-0": 7})} if again else {})
    records = [RecordedRun("a", *map(at, record[:3]), record[3])] if record else []
    lent = lent_hours(occupancy(tmp_path, 0, FULL), occupancy(tmp_path, 1, later), *records)
    assert lent == pytest.approx(3 * hours)


@pytest.mark.parametrize(
    ("change", "lent"),
    [({"peak": 2}, 1), ({"stuck": {"a": "No image."}}, 0), ({"jobs": FULL | {"b": (0, {"n-1": 6})}}, 1)],
)
def test_what_changed_between_two_cycles_counts_as_whichever_lends_less(tmp_path, change, lent):
    for first, second in (({}, change), (change, {})):
        left, found = (occupancy(tmp_path, h, **{"jobs": FULL} | c) for h, c in enumerate((first, second)))
        assert lent_hours(left, found) == pytest.approx(lent)
