import pytest

from gpuplan.model.errors import GpuplanError
from gpuplan.model.snapshot import StartJob
from gpuplan.model.units import DAY, HOUR, WEEK
from gpuplan.simulation.persistent_cluster import PersistentCluster
from tests.installations import MONDAY_NOON, small_cluster


def start_a_job(settings):
    cluster = PersistentCluster(settings)
    job = next(job for job in cluster.observe(MONDAY_NOON).waiting if job.gpus <= 8)
    cluster.apply([StartJob(job.id, {"node-0": job.gpus})])
    return job


def test_a_new_cluster_has_four_weeks_of_history_and_a_queue(tmp_path):
    cluster = PersistentCluster(small_cluster(tmp_path))
    assert cluster.observe(MONDAY_NOON).waiting
    ended = cluster.records({}).ended
    assert min(attempt.started for attempt in ended) < MONDAY_NOON - 3 * WEEK
    assert max(attempt.ended for attempt in ended) <= MONDAY_NOON
    assert len(cluster.records({}).demand) == 4 * 7 * 48 - 1  # The last sample is known only a step later.


def test_observing_writes_nothing(tmp_path):
    PersistentCluster(small_cluster(tmp_path)).observe(MONDAY_NOON)
    assert not list(tmp_path.iterdir())


def test_a_started_job_runs_on_in_the_next_process_and_ends_in_a_later_one(tmp_path):
    settings = small_cluster(tmp_path)
    job = start_a_job(settings)
    assert [attempt.job for attempt in PersistentCluster(settings).observe(MONDAY_NOON).running] == [job]
    later = PersistentCluster(settings)
    assert not later.observe(MONDAY_NOON + 60 * DAY).running
    assert job in [attempt.job for attempt in later.records({"simulated": MONDAY_NOON}).ended]


def test_the_same_jobs_arrive_however_often_the_cluster_is_saved(tmp_path_factory):
    def queue_after(hours):
        settings = small_cluster(tmp_path_factory.mktemp("state"))
        for hour in hours:
            cluster = PersistentCluster(settings)
            waiting = cluster.observe(MONDAY_NOON + hour * HOUR).waiting
            cluster.apply([])
        return list(waiting)

    assert queue_after([0, 1, 1, 2, 3, 5]) == queue_after([0, 5]) != queue_after([0])


def test_removing_a_busy_node_is_explained(tmp_path):
    start_a_job(small_cluster(tmp_path))
    renamed = small_cluster(tmp_path, nodes=[{"name": "other", "count": 3, "gpus": 8}])
    with pytest.raises(GpuplanError, match=r"no longer has\. Delete it"):
        PersistentCluster(renamed).observe(MONDAY_NOON)


def test_a_damaged_file_is_explained(tmp_path):
    (tmp_path / "simulated-cluster.json").write_text("{")
    with pytest.raises(GpuplanError, match=r"simulated-cluster\.json: is damaged"):
        PersistentCluster(small_cluster(tmp_path)).observe(MONDAY_NOON)
