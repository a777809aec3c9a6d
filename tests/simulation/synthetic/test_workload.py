from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from gpuplan.config.settings import Settings
from gpuplan.model.units import DAY, HOUR, WEEK
from gpuplan.simulation.synthetic.demand import synthetic_demand
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from tests.ingest.job_files import read_jobs

MONDAY = pd.Timestamp("2026-03-02T00:00Z").timestamp()


def cluster(count=8, gpus=8, peak=16, zone="UTC"):
    service = {"name": "chat", "max_gpus": peak, "swap_cap": 4, "time_zone": zone}
    return Settings(nodes=[{"name": "node", "count": count, "gpus": gpus}], services=[service])


@pytest.fixture(scope="module")
def year():
    return synthetic_jobs(cluster(), MONDAY, MONDAY + 52 * WEEK)


@pytest.mark.parametrize("make", [synthetic_jobs, synthetic_demand])
def test_slices_join_up_to_the_whole(make):
    burst = synthetic_jobs(cluster(), MONDAY, MONDAY + DAY)["submitted"]
    within_a_burst = burst[burst.diff() == pd.Timedelta(seconds=5)].iloc[0].timestamp()
    cuts = [MONDAY, within_a_burst, within_a_burst + 0.25, MONDAY + DAY + 777.7, MONDAY + 3 * DAY]
    slices = [make(cluster(), start, end) for start, end in pairwise(cuts)]
    whole = make(cluster(), cuts[0], cuts[-1])
    pd.testing.assert_frame_equal(pd.concat(slices, ignore_index=True), whole, check_exact=True)
    assert not whole.equals(make(cluster(), cuts[0], cuts[-1], seed=1))


def test_jobs_offer_the_load_on_the_gpus_that_services_leave(year):
    offered = (year["gpus"] * year["run_seconds"]).sum() / (52 * WEEK)
    assert offered == pytest.approx(0.95 * (64 - 16), rel=0.08)


def test_jobs_are_varied_and_heavy_tailed(year):
    assert year["id"].is_unique
    assert year[["kind", "variant", "algorithm", "calibration", "outcome"]].nunique().tolist() == [
        3,
        10,
        3,
        4,
        3,
    ]
    assert year["run_seconds"].median() < 2 * HOUR < 2 * DAY < year["run_seconds"].max() < WEEK
    timed_out = year[year["outcome"] == "timeout"]
    assert timed_out["run_seconds"].equals(timed_out["limit_seconds"])


def test_training_time_follows_its_description(year):
    runs = year[(year["variant"] == "full") & (year["outcome"] == "completed")]
    work = runs["params_b"] * runs["tokens"] / runs["gpus"]
    assert 0.85 < np.corrcoef(np.log(work), np.log(runs["run_seconds"]))[0, 1] < 0.995


def test_jobs_fit_the_nodes():
    # Eight GPUs would neither fit a node of six nor fill whole ones.
    assert set(synthetic_jobs(cluster(count=20, gpus=6), MONDAY, MONDAY + WEEK)["gpus"]) == {1, 2, 4}


def test_a_cluster_that_services_fill_gets_no_jobs():
    assert synthetic_jobs(cluster(count=2), MONDAY, MONDAY + WEEK).empty


def test_jobs_survive_being_saved_and_read(year, tmp_path):
    year.head(500).to_csv(tmp_path / "jobs.csv", index=False)
    pd.testing.assert_frame_equal(read_jobs(tmp_path / "jobs.csv"), year.head(500))


def test_demand_follows_the_services_own_day_and_week():
    demand = synthetic_demand(cluster(zone="Asia/Tokyo"), MONDAY, MONDAY + 4 * WEEK)
    local, gpus = demand["time"].dt.tz_convert("Asia/Tokyo").dt, demand["gpus"]
    assert 10 <= gpus.groupby(local.hour).mean().idxmax() <= 16
    assert gpus[local.day_of_week >= 5].mean() < 0.8 * gpus[local.day_of_week < 5].mean()
    assert 14 < gpus.max() <= 16


def test_demand_by_the_minute_has_bursts():
    gpus = synthetic_demand(cluster(), MONDAY, MONDAY + DAY, every_seconds=60)["gpus"]
    assert len(gpus) == 24 * 60
    assert gpus.pct_change().max() > 0.3
