"""A job is billed for what it held at each moment, from every source of history. The data is synthetic."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from gpuplan.ingest.jobs import job_table
from gpuplan.integrations.interface import ClusterRecords
from gpuplan.integrations.kubernetes.kubectl_export import jobs_export
from gpuplan.integrations.prometheus.pod_metrics import reply_export
from gpuplan.model.jobs import Attempt, HeldSpan, JobSpec
from gpuplan.model.snapshot import Snapshot
from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.recording.records import store_observed, store_vanished
from gpuplan.reports.usage.generate import write_report
from gpuplan.reports.usage.reading import read_month
from gpuplan.reports.usage.savings import measure_savings
from gpuplan.reports.usage.sections.budgets import spending_of
from gpuplan.reports.usage.usage_table import usage_table
from gpuplan.storage.control import INSTALLATION, Loan, note_control
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from gpuplan.storage.imports import store_exports
from gpuplan.storage.journal import Journal
from gpuplan.storage.pod_memory import DOCUMENT
from tests.integrations.kubernetes.test_exports import reply
from tests.integrations.prometheus import state_metrics
from tests.reports.usage.test_report import APRIL, MARCH, calculated, cluster, costs, ran, store

TWO_POOLS = {
    "nodes": [{"name": "big", "gpus": 8, "pool": "h100"}, {"name": "small", "gpus": 8, "pool": "l4"}],
    "pools": [{"name": "h100", "price": 4}, {"name": "l4", "price": 1}],
}
CONTAINERS = [{"resources": {"limits": {"nvidia.com/gpu": "2"}}}]
JOB = JobSpec("a/train", 6, submitted=MARCH, team="a", manager="kubernetes")


def at(hours):
    return None if hours is None else MARCH + hours * HOUR


def import_pods(settings, *pods, ended=None, parallelism=3, **status):
    """Import a Job whose pods of two GPUs are each given as a node, a start and an end."""
    if ended:
        status["conditions"] = [{"type": "Failed", "status": "True", "lastTransitionTime": iso(at(ended))}]
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"namespace": "a", "name": "train", "uid": "1", "creationTimestamp": iso(MARCH)},
        "spec": {"parallelism": parallelism, "template": {"spec": {"containers": CONTAINERS}}},
        "status": {"startTime": iso(MARCH), **status},
    }
    items = [
        {
            "kind": "Pod",
            "metadata": {"ownerReferences": [{"controller": True, "uid": "1"}]},
            "spec": {"nodeName": node, "containers": CONTAINERS},
            "status": {
                "phase": "Failed" if end else "Running",
                "startTime": iso(at(start)),
                "containerStatuses": [{"state": {"terminated": {"finishedAt": end and iso(at(end))}}}],
            },
        }
        for node, start, end in pods
    ]
    export = jobs_export(Path("jobs.json"), {"kind": "List", "items": [job, *items]}, settings)
    with open_database(settings) as engine:
        store_exports(engine, [("jobs.json", export)], APRIL)
    return export


def hours(written, table="team"):
    rows = written.tables[f"hours_by_{table}"].rows
    return dict(zip(rows[table], rows["allocated_gpu_hours"].round(6), strict=True))


@pytest.mark.parametrize(
    ("pods", "parallelism", "gpu_hours"),
    [
        pytest.param([(0, 0.5), (0, 1), (0, 10)], 3, 23, id="end apart"),
        pytest.param([(0, 10), (6, 10), (9, 10)], 3, 30, id="start apart"),
        pytest.param([(0, 1), (4, 5), (9, 10)], 1, 6, id="retries"),
        pytest.param([(0, 10), (2, 4), (2, 4)], 1, 28, id="grown and shrunk"),
    ],
)
def test_the_bill_the_waste_and_the_budget_follow_each_pod(tmp_path, pods, parallelism, gpu_hours):
    settings = cluster(tmp_path, teams=[{"name": "a", "budget": {"money": 1000}}])
    import_pods(settings, *(("n-0", *times) for times in pods), ended=10, parallelism=parallelism)
    found = calculated(settings)

    assert (hours(found), costs(found)["a"]) == ({"a": gpu_hours}, 2 * gpu_hours)
    assert costs(found)["(idle)"] == 2 * (80 - gpu_hours)
    assert found.tables["waste-failures"].rows[["runs", "gpu_hours"]].to_numpy().tolist() == [[1, gpu_hours]]
    assert found.tables["budgets"].rows["spent"].tolist() == [2 * gpu_hours]


def test_pods_are_cut_at_the_periods_ends_and_at_a_price_change_in_their_own_pools(tmp_path):
    cheaper = {"name": "h100", "price": 4, "earlier_prices": [{"until": iso(at(3)), "price": 10}]}
    settings = cluster(tmp_path, nodes=TWO_POOLS["nodes"], pools=[cheaper, {"name": "l4", "price": 1}])
    import_pods(settings, ("big-0", 0, 1), ("big-0", 0, 4), ("small-0", 0, 10), ended=10)
    found = calculated(settings, start=iso(at(2)), until=iso(at(8)))

    assert hours(found, "pool") == {"h100": 4, "l4": 12}
    assert hours(found, "node") == {"big-0": 4, "small-0": 12}
    assert costs(found)["a"] == 2 * 10 + 2 * 4 + 12 * 1


def test_pods_that_run_together_in_two_pools_pay_each_pools_price(tmp_path):
    settings = cluster(tmp_path, **TWO_POOLS)
    import_pods(settings, ("big-0", 0, 1), ("small-0", 0, 1), ended=1, parallelism=2)
    assert costs(calculated(settings))["a"] == 2 * 4 + 2 * 1


def test_a_later_export_carries_a_running_job_on_even_without_its_pods(tmp_path):
    settings = cluster(tmp_path)
    import_pods(settings, ("n-0", 0, 1), ("n-0", 0, 2), ("n-0", 0, None))
    assert hours(calculated(settings)) == {"a": 2 * (1 + 2 + 2)}
    import_pods(settings, ended=10)
    assert hours(calculated(settings)) == {"a": 2 * (1 + 2 + 10)}


def test_an_export_that_lacks_some_of_a_jobs_pods_says_so(tmp_path):
    export = import_pods(cluster(tmp_path), ("n-0", 0, 1), ended=1, failed=3)
    assert "lack some of their pods, whose hours are too low: 1." in export.understood[-1]


def test_kube_state_metrics_bill_each_pod_and_an_hour_without_scrapes_is_unknown(tmp_path):
    settings = cluster(tmp_path, nodes=[{"name": "node", "count": 2, "gpus": 8}])
    pods = [("a", 1, 1.5), ("b", 1, 2), ("c", 1, 11), ("retry", 12, 13)]
    series = [
        one for name, start, end in pods for one in state_metrics.pod(name, "Job/embed", 2, 1, start, end)
    ]
    export = reply_export(Path("reply.json"), reply(one for one in series if one[2]), settings)
    with open_database(settings) as engine:
        store_exports(engine, [("reply.json", export)], APRIL)
    period = iso(state_metrics.hours(1)), iso(state_metrics.END)
    found = write_report(settings, tmp_path / "out", *period)

    assert hours(found) == {"vision": 23 + 2}
    assert found.usage.unknown == pytest.approx(16 * 65 / 60)


def test_a_row_without_readable_spans_is_billed_whole_as_before(tmp_path):
    texts = [None, "", "n-0=2", "n-0=2@0-60 nonsense", "n-0=-2@0-"]
    jobs = job_table([ran(name, MARCH, 10, gpus=6, team=name) for name in "abcde"], (), APRIL)
    with open_database(cluster(tmp_path)) as engine:
        History(engine, "real").add_jobs(jobs.assign(held_spans=pd.array(texts, "str")))
    assert hours(calculated(cluster(tmp_path))) == dict.fromkeys("abcde", 60)


def test_a_job_that_was_stopped_to_grow_is_billed_at_each_size_and_loses_only_what_it_held(tmp_path):
    settings, says = cluster(tmp_path), {"checkpointable": True, "checkpoint_interval_seconds": HOUR}
    small = ran("grown", MARCH, 4, 2, "preempted", {"n-0": 4}, max_gpus=8, **says)
    small = replace(small, held_spans=[HeldSpan("n-0", 2, at(0), at(1)), HeldSpan("n-0", 2, at(0))])
    store(settings, small, Attempt(small.job, at(5), {"n-0": 8}, 1, at(7), "completed"))
    with open_database(settings) as engine:
        for time in (at(4) - 60, at(4) + 60):
            note_control(engine, settings, "real", time, {INSTALLATION: Loan(True)}, {})
    found = calculated(settings)

    assert found.usage.lines.set_index("use")["gpu_hours"].to_dict() == {"work": 2 + 6 + 16, "lost work": 2}
    assert measure_savings(found.data).lost_gpu_hours == 2


class Watcher:
    """Records observations of one Kubernetes job, whose pods of two GPUs are given as a start and an end."""

    def __init__(self, history):
        self.history = history

    def attempt(self, *pods):
        spans = [HeldSpan("n-0", 2, at(start), at(end)) for start, end in pods]
        started = min((span.since for span in spans), default=MARCH)
        return Attempt(JOB, started, {"n-0": 2 * len(pods) or 6}, held_spans=spans)

    def see(self, hour, *pods, outcome=None, ended=None):
        attempt = replace(self.attempt(*pods), outcome=outcome, ended=at(ended))
        running, waiting = ([attempt], []) if pods else ([], [JOB])
        snapshot = Snapshot(at(hour), (), *(((), ()) if outcome else (waiting, running)), {})
        store_observed(self.history, ClusterRecords([attempt] if outcome else []), snapshot)
        return snapshot


@pytest.fixture
def watcher(tmp_path):
    with open_database(cluster(tmp_path)) as engine:
        yield Watcher(History(engine, "real"))


def test_pods_that_were_deleted_while_gpuplan_watched_are_still_billed(tmp_path, watcher):
    settings = cluster(tmp_path)
    watcher.see(0, (0, None), (0, None), (0, None))
    watcher.see(2, (0, 1), (0, None), (0, None))
    watcher.see(3, (0, None))  # One pod was cleaned up, and one was deleted as it ran.
    running = watcher.see(5, (4, None))  # The last was replaced, which moves the Job's visible start.
    month = read_month(settings, watcher.history, running, at(5))
    assert spending_of(month, usage_table(month)).gpu_hours["a"] == 2 * (1 + 3 + 5 + 1)

    watcher.see(10, (4, 9), outcome="completed", ended=9)
    watcher.see(10.1, outcome="completed", ended=9)  # It is read again, and now has no pods.
    assert hours(calculated(settings)) == {"a": 2 * (1 + 3 + 5 + 5)}


def test_the_gap_between_retries_is_free_and_a_deleted_job_keeps_its_past(tmp_path, watcher):
    watcher.see(0, (0, None))
    watcher.see(1)
    watcher.see(2)
    last = watcher.see(4, (4, None))
    store_vanished(watcher.history, [replace(last.running[0], ended=at(6), outcome="cancelled")], at(6))
    assert hours(calculated(cluster(tmp_path))) == {"a": 2 * (1 + 2)}


def test_a_job_stays_on_the_bill_while_it_waits_for_a_retry_and_if_it_is_deleted_then(tmp_path, watcher):
    watcher.see(0, (0, None), (0, None))
    watcher.see(1, (0, 1), (0, None))
    watcher.see(2)
    month = read_month(cluster(tmp_path), watcher.history, watcher.see(3), at(3))
    assert spending_of(month, usage_table(month)).gpu_hours["a"] == 2 * (1 + 2)

    store_observed(watcher.history, ClusterRecords(), Snapshot(at(4), (), (), (), {}))
    store_vanished(watcher.history, [], at(4), [JOB, replace(JOB, id="a/never-ran")])
    assert watcher.history.jobs()[["id", "outcome"]].to_numpy().tolist() == [[JOB.id, "cancelled"]]
    assert hours(calculated(cluster(tmp_path)), "node") == {"n-0": 2 * (1 + 2)}


def test_a_start_that_was_taken_back_is_no_part_of_the_next(watcher):
    stuck = replace(watcher.see(0, (0, None)), time=at(0.1), stuck={JOB.id: "its image cannot be pulled"})
    store_observed(watcher.history, ClusterRecords(), stuck)
    watcher.see(0.2)
    watcher.see(3, (2, 3), outcome="completed", ended=3)
    assert watcher.history.jobs()["run_seconds"].tolist() == [HOUR]


def test_a_pod_that_is_late_to_show_its_end_is_not_counted_twice(tmp_path, watcher):
    watcher.see(1.01, (0, None), (0, None))
    watcher.see(2, (0, 1), (0, 2), outcome="completed", ended=2)
    assert hours(calculated(cluster(tmp_path))) == {"a": 2 * (1 + 2)}


def test_the_pods_of_a_job_that_has_long_ended_are_forgotten(watcher):
    watcher.see(1, (0, 1), outcome="completed", ended=1)
    for hour in (2, 3):
        other = replace(watcher.attempt((2, None)), job=replace(JOB, id="a/other"))
        store_observed(watcher.history, ClusterRecords(), Snapshot(at(hour), (), (), [other], {}))
    assert [key.split()[0] for key in Journal(watcher.history.engine).get(DOCUMENT)] == ["a/other"]


def test_a_running_job_that_slurm_resized_counts_at_each_size(tmp_path, watcher):
    before = replace(ran("7", MARCH, 2, 8, "preempted", manager="slurm"), ended_by_resize=True)
    watcher.history.add_jobs(job_table([before], (), APRIL))
    now = Snapshot(at(5), (), (), [Attempt(before.job, MARCH, {"n-0": 4})], {})
    month = read_month(cluster(tmp_path), watcher.history, now, MARCH + DAY)
    assert spending_of(month, usage_table(month)).gpu_hours["a"] == 8 * 2 + 4 * 3
