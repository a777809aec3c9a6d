import csv
import json
import random
from datetime import datetime
from decimal import Decimal

import pandas as pd
import pytest

from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.export import Export
from gpuplan.ingest.jobs import job_table, to_times
from gpuplan.ingest.utilization import UTILIZATION_COLUMNS, completed
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.plan import Plan
from gpuplan.model.services import DemandSample
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.reports.usage.attempts import UNATTRIBUTED
from gpuplan.reports.usage.generate import write_report
from gpuplan.reports.usage.inputs import ReportData
from gpuplan.reports.usage.output import totals
from gpuplan.reports.usage.reading import read_history
from gpuplan.reports.usage.report import SECTIONS, build_report
from gpuplan.reports.usage.sections import ReportTable, Section
from gpuplan.reports.usage.sections.chargeback import bill_of
from gpuplan.reports.usage.usage_table import usage_table
from gpuplan.scheduler.state import SchedulerState
from gpuplan.storage.cycles import CycleContext, StoredCycle
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.imports import store_exports
from gpuplan.storage.journal import Journal
from gpuplan.storage.utilization import Utilization

MARCH = datetime.fromisoformat("2026-03-01T00:00Z").timestamp()
APRIL = MARCH + 31 * DAY
CHAT = {"name": "chat", "team": "web", "max_gpus": 4, "swap_cap": 4}


def cluster(folder, **changes):
    plain = {"state_dir": folder / "state", "nodes": [{"name": "n", "gpus": 8}], "pools": [{"price": 2}]}
    return Settings.model_validate(plain | changes)


def ran(name, start, hours, gpus=1, outcome="completed", nodes=None, **job):
    end = start + hours * HOUR if outcome else None
    return Attempt(
        JobSpec(name, gpus, submitted=start, **{"team": "a"} | job), start, nodes or {}, 0, end, outcome
    )


def store(settings, *attempts, demand=(), samples=None, origin="real"):
    with open_database(settings) as engine:
        jobs = job_table(attempts, (), APRIL)
        if origin == "real":  # As an export of all of March.
            export = Export("jobs", "", jobs, tuple(jobs), covered=[(MARCH - DAY, APRIL + DAY)])
            store_exports(engine, [("march.csv", export)], APRIL)
        else:
            History(engine, origin).add_jobs(jobs)
        History(engine, origin).add_demand(demand_table(demand))
        if samples is not None:
            Utilization(engine, origin).add(samples)


def report(settings, **period):
    period = period or {"start": "2026-03-01", "until": "2026-03-02"}
    return write_report(settings, settings.state_dir.parent / "out", now=APRIL + 9 * DAY, **period)


def calculated(settings, start="2026-03-01", until="2026-03-02"):
    """The report in half the time, since nothing is written."""
    period = (pd.Timestamp(time, tz="UTC").timestamp() for time in (start, until))
    with open_database(settings) as engine:
        data = read_history(settings, engine, *period, "UTC", APRIL + 9 * DAY)
    return build_report(data, usage_table(data))


def costs(written):
    return written.tables["cost_by_team"].rows.set_index("payer")["cost"].to_dict()


def random_data(folder, seed):
    rng = random.Random(seed)
    start, change = MARCH + rng.uniform(0, DAY), MARCH + rng.randrange(0, int(3 * DAY))
    end, (old, new, other) = start + rng.uniform(60, 2 * DAY), (rng.uniform(0, 9) for _ in range(3))
    gpus = rng.choice([4, 400])  # The history overfills the smaller cluster.
    settings = cluster(
        folder,
        nodes=[{"name": "n", "gpus": gpus}, {"name": "m", "gpus": gpus, "pool": "other"}],
        pools=[
            {"price": new, "earlier_prices": [{"until": iso(change), "price": old}]},
            {"name": "other", "price": other},
        ],
        services=[CHAT],
    )
    attempts = [
        ran(
            f"job-{number}",
            MARCH + rng.uniform(-DAY, 3 * DAY),
            rng.uniform(0, 30),
            rng.randint(1, 8),
            rng.choice(["completed", "preempted"]),
            team=rng.choice(["", *"abcdef"]),
            pools=rng.choice([(), ("default",), ("other",)]),
            checkpointable=rng.random() < 0.5,
        )
        for number in range(40)
    ]
    demand = demand_table(DemandSample(MARCH + n * 1000, "chat", rng.uniform(0, 5)) for n in range(200))
    held = pd.DataFrame({"time": [MARCH + n * 1800 for n in range(60)], "service": "chat", "gpus": 3})
    samples = pd.DataFrame(columns=list(UTILIZATION_COLUMNS)).astype(UTILIZATION_COLUMNS)
    data = ReportData(settings, start, end, "UTC", job_table(attempts, (), end), demand, held, samples)
    change = min(max(change, start), end)
    configured = gpus * (old * (change - start) + new * (end - change) + other * (end - start)) / HOUR
    return data, configured, gpus == 400


@pytest.mark.parametrize("seed", range(20))
def test_charges_and_idle_add_up_to_the_clusters_cost_to_the_cent(tmp_path, seed):
    data, configured, fits = random_data(tmp_path, seed)
    usage = usage_table(data)
    cents = bill_of(data.settings, usage)["minor_units"]

    total = configured if fits else sum(pool.capacity @ pool.prices for pool in usage.pools)
    assert cents.dtype == "int64" and cents.min() >= 0
    assert cents.sum() == round(total * 100) >= round(configured * 100)
    assert (cents.iloc[:-1] - usage.lines["cost"] * 100).abs().max() < 1


def test_a_job_is_split_at_a_price_change_and_at_the_end_of_a_month_whose_clocks_change(tmp_path):
    earlier = [{"until": "2026-03-31T21:00Z", "price": 1}]
    settings = cluster(tmp_path, pools=[{"price": 2, "earlier_prices": earlier}])
    store(settings, ran("late", APRIL - 5 * HOUR, 10))

    # March in Berlin has 743 hours, and ends at 22:00 UTC.
    bill = costs(report(settings, month="2026-03", zone="Europe/Berlin"))
    assert bill == {"a": 2 * 1 + 1 * 2, "(idle)": 8 * 744 - 4, "(total)": 8 * (742 * 1 + 1 * 2)}


def test_a_closed_month_keeps_its_bill_and_shows_what_changed_since(tmp_path):
    store(cluster(tmp_path), ran("first", MARCH, 10))
    report(cluster(tmp_path), month="2026-03")
    billed = (tmp_path / "out/bill.csv").read_bytes()
    assert "bill_differences" not in report(cluster(tmp_path), month="2026-03").tables

    edited = cluster(tmp_path, nodes=[{"name": "n", "gpus": 16}], pools=[{"price": 3}])
    store(edited, ran("found later", MARCH, 1, team="b"))
    changes = report(edited, month="2026-03").tables["bill_differences"].rows.set_index("payer")

    assert (tmp_path / "out/bill.csv").read_bytes() == billed
    assert changes.loc[["a", "b"], "difference"].tolist() == [10, 3]
    report(edited)
    assert not (tmp_path / "out/bill_differences.csv").exists()


def test_a_running_job_is_billed_from_the_journal_and_its_end_changes_nothing(tmp_path):
    settings, seen = cluster(tmp_path, slurm={}), APRIL + HOUR
    snapshot = Snapshot(seen, settings.cluster_nodes(), (), [ran("long", APRIL - DAY, 0, outcome=None)], {})
    with open_database(settings) as engine:
        state = StoredCycle(
            CycleContext(snapshot, SchedulerState(), seen, 1800), Plan("fast", 0.0, (), (), ())
        )
        Journal(engine).add_intent("shadow", state, [])
    assert costs(report(settings, month="2026-03"))["a"] == 48

    store(settings, ran("long", APRIL - DAY, 72))
    assert "bill_differences" not in report(settings, month="2026-03").tables


@pytest.mark.parametrize(
    ("billing", "expected"),
    [
        ({}, {"web": 10, "a": 11, "(cluster)": 1}),
        ({"headroom": "cluster", "lost_work": "team"}, {"web": 3, "a": 12, "(cluster)": 7}),
    ],
)
def test_headroom_and_lost_work_go_to_their_payers_and_a_lent_hour_is_billed_once(
    tmp_path, billing, expected
):
    settings = cluster(tmp_path, services=[CHAT], billing=billing)
    stopped = ran("stopped", MARCH + HOUR, 1, outcome="preempted", checkpointable=True)
    demand = [DemandSample(MARCH + step * 1800, "chat", 1) for step in range(3)]
    store(settings, ran("borrower", MARCH, 0.5, gpus=6), ran("x", MARCH + DAY / 2, 2), stopped, demand=demand)

    # In three half hours, chat serves on 1 GPU, and keeps 1, 3 and 3 more.
    charged = {payer: cost for payer, cost in costs(report(settings)).items() if payer != "(idle)"}
    assert charged == {"(total)": 384, "(unknown)": 4 * 22.5 * 2} | expected


@pytest.mark.parametrize(
    ("says", "hours"),
    [
        ({"checkpointable": True, "checkpoint_interval_seconds": 2 * HOUR, "restart_seconds": HOUR}, 3),
        ({"checkpointable": True, "restart_seconds": 9 * HOUR}, 4),
        ({"queue": "spot"}, 1.5),
        ({"queue": "spot", "checkpoint_interval_seconds": 0}, 0.5),
        ({"checkpoint_interval_seconds": 0}, 4),
    ],
)
def test_the_lost_work_is_what_the_scheduler_counts(tmp_path, says, hours):
    spot = {"name": "spot", "checkpointable": True, "checkpoint_interval_minutes": 60, "restart_minutes": 30}
    settings = cluster(tmp_path, queues=[spot])
    stopped = ran("stopped", MARCH, 4, gpus=1, outcome="preempted", **says)
    store(settings, stopped, ran("x", MARCH + DAY / 2, 2))
    assert settings.seconds_lost(stopped.job, 4 * HOUR) == hours * HOUR
    assert costs(report(settings))["(cluster)"] == hours * settings.pool("default").price


def test_accounts_and_namespaces_are_mapped_and_the_rest_is_unattributed(tmp_path):
    settings = cluster(tmp_path, teams=[{"name": "vision", "accounts": ["cv"], "namespaces": ["img"]}])
    by_account = ran("1", MARCH, 1, team="", description={"account": "cv"})
    store(settings, by_account, ran("2", MARCH, 2, team="img"), ran("3", MARCH, 4, team=""))

    assert costs(report(settings)) == {"vision": 6, "(unattributed)": 8, "(idle)": 370, "(total)": 384}


def test_busy_counts_only_sampled_hours_and_is_unknown_elsewhere(tmp_path):
    settings = cluster(tmp_path)
    times = to_times(pd.Series([MARCH + n * 600 for n in range(1, 7)]))
    samples = completed(pd.DataFrame({"time": times, "node": "n-0", "gpu": "0", "job": "1", "busy": 0.5}))
    store(settings, ran("1", MARCH, 4, nodes={"n-0": 1}), ran("2", MARCH, 3, team="b"), samples=samples)
    tables = report(settings).tables

    for name in ("hours_by_team", "hours_by_node"):
        rows = tables[name].rows[["allocated_gpu_hours", "share_sampled", "busy_gpu_hours"]]
        assert rows.fillna(-1).round(6).to_numpy().tolist() == [[4, 0.25, 0.5], [3, 0, -1]]
    assert tables["cost_by_team"].rows["cost_per_busy_gpu_hour"][0] == pytest.approx(4)


def test_a_history_that_overfills_the_cluster_raises_its_capacity_and_says_so(tmp_path):
    store(cluster(tmp_path), ran("big", MARCH, 24, gpus=10))
    written = report(cluster(tmp_path))

    assert costs(written) == {"a": 480, "(idle)": 0, "(total)": 480}
    assert "by 48.0 GPU-hours" in written.sections[1].notes[1]


def test_a_formula_stays_text_in_csv_and_the_written_charges_add_up(tmp_path):
    store(cluster(tmp_path), ran("1", MARCH, 1 / 3, team="=cmd()"), origin="synthetic")
    report(cluster(tmp_path))

    *lines, total = csv.DictReader((tmp_path / "out/cost_by_team.csv").read_text().splitlines())
    assert lines[0]["payer"] == "'=cmd()"
    assert sum(Decimal(line["cost"]) for line in lines) == Decimal(total["cost"]) == 384
    document = json.loads((tmp_path / "out/cost_by_team.json").read_text())
    assert (document["version"], document["synthetic"], document["rows"][0]["payer"]) == (1, True, "=cmd()")


def test_a_month_with_no_data_is_all_unknown_and_stays_open(tmp_path):
    assert costs(report(cluster(tmp_path), month="2026-03")) == {
        "(idle)": 0,
        "(unknown)": 11904,
        "(total)": 11904,
    }
    store(cluster(tmp_path), ran("1", MARCH, 1))
    assert costs(report(cluster(tmp_path), month="2026-03"))["a"] == 2


@pytest.mark.parametrize(
    ("period", "message"),
    [
        ({"month": "March"}, "is not a month"),
        ({"month": "2026-03", "start": "2026-03-02"}, "whole period"),
        ({"start": "2026-03-02", "reissue": True}, "whole month"),
        ({"month": "2026-03", "reissue": True}, "charge nobody"),
        ({"month": "2030-01"}, "earlier start"),
        ({"zone": "Mars"}, "not a time zone"),
        ({"zone": "berlin"}, "Is it Europe/Berlin"),
        ({"start": "2026-03-29T02:30", "zone": "Europe/Berlin"}, "clocks"),
    ],
)
def test_a_bad_period_is_explained(tmp_path, period, message):
    with pytest.raises(InputError, match=message):
        report(cluster(tmp_path), **period)


def test_imported_samples_alone_set_the_period_and_outrank_a_synthetic_history(tmp_path):
    store(cluster(tmp_path), ran("simulated", APRIL, 1), origin="synthetic")
    times = to_times(pd.Series([MARCH + n * 60 for n in range(61)]))
    samples = pd.DataFrame({"time": times, "node": "n-0", "gpu": "0", "job": "1", "busy": 0.2})
    store(cluster(tmp_path), samples=completed(samples))
    written = report(cluster(tmp_path), zone="UTC")
    data = written.data

    assert "import the jobs" in totals(written)[2][2]
    assert (data.start, data.end, data.synthetic) == (MARCH, MARCH + HOUR, False)


def test_a_service_is_as_busy_as_its_pods(tmp_path):
    settings = cluster(tmp_path, services=[CHAT])
    times = to_times(pd.Series([MARCH + n * 600 for n in range(7)]))
    samples = pd.DataFrame({"time": times, "node": "n-0", "gpu": "0", "pod": "chat-7c9d5-x2", "busy": 0.4})
    demand = [DemandSample(MARCH + step * 1800, "chat", 1) for step in range(2)]
    store(settings, demand=demand, samples=completed(samples))

    row = report(settings).tables["hours_by_kind"].rows.iloc[0]
    assert row[["allocated_gpu_hours", "share_sampled", "busy_gpu_hours"]].tolist() == pytest.approx(
        [4, 0.25, 0.4]
    )


def test_a_reissued_bill_corrects_the_month_and_closes_it_again(tmp_path):
    store(cluster(tmp_path), ran("1", MARCH, 10))
    report(cluster(tmp_path), month="2026-03")
    mended = cluster(tmp_path, pools=[{"price": 3}])
    for _ in range(2):  # A repeat must not hide the correction.
        tables = report(mended, month="2026-03", reissue=True).tables
        assert tables["bill_corrections"].rows.set_index("payer").loc["a", "difference"] == 10
        assert "bill_differences" not in tables

    assert costs(report(cluster(tmp_path), month="2026-03"))["a"] == 30


def test_spare_replicas_do_not_open_the_report_beside_the_reservation_that_includes_them(tmp_path):
    settings = cluster(tmp_path, services=[CHAT])
    store(settings, demand=[DemandSample(MARCH + n * 1800, "chat", 1 + n % 2) for n in range(48)])
    written = report(settings)

    assert "waste-replicas" in [finding.table for finding in written.findings]
    assert [finding.table for finding in written.top_findings] == ["waste-reservation"]


def test_a_section_that_is_listed_appears_in_the_page_and_as_files(tmp_path, monkeypatch):
    def queues(data, usage):
        jobs = usage.attempts.fillna({"queue": UNATTRIBUTED})
        rows = jobs.groupby("queue", as_index=False)["gpu_hours"].sum()
        return Section("Queues", [ReportTable("hours_by_queue", "By queue", rows, {"gpu_hours": "hours"})])

    monkeypatch.setattr("gpuplan.reports.usage.report.SECTIONS", [*SECTIONS, queues])
    store(cluster(tmp_path), ran("j", MARCH, 3, queue="night"), ran("k", MARCH, 2))
    report(cluster(tmp_path))
    lines = (tmp_path / "out" / "hours_by_queue.csv").read_text().split()
    assert lines == ["queue,gpu_hours", "(unattributed),2.0", "night,3.0"]
    assert "<h2>Queues</h2>" in (tmp_path / "out" / "report.html").read_text()
