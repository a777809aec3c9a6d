"""A period's history, from synthetic series in a real Prometheus."""

import httpx
import pytest

from gpuplan.config.settings import Settings
from gpuplan.ingest.export import ReadOptions
from gpuplan.integrations.exports import read_file
from gpuplan.integrations.prometheus.export import past_exports
from gpuplan.integrations.prometheus.pod_metrics import QUERY
from tests.harness import gpuplan, write_config
from tests.integrations.prometheus.state_metrics import COVERAGE, END, JOBS, START, cluster, points, summary
from tests.live.prometheus_rig import prometheus, series, vllm  # noqa: F401


@pytest.fixture(scope="module")
def settings(prometheus):  # noqa: F811
    busy = series("DCGM_FI_DEV_GPU_UTIL", {"Hostname": "node-0", "gpu": "0"}, points(80, END - 3000, END))
    prometheus.serve(*(series(*one) for one in cluster()), vllm("chat", lambda _: 2, END - 3600, END), busy)
    return Settings(
        nodes=[{"name": "node", "count": 2, "gpus": 8}],
        services=[{"name": "chat", "min_gpus": 1, "max_gpus": 8, "swap_cap": 2}],
        prometheus={"url": prometheus.url},
    )


def test_jobs_demand_and_utilization_are_read_for_a_period(settings):
    jobs, demand, utilization = past_exports(settings, START, END)
    assert summary(jobs.table) == JOBS
    assert all(part in " ".join(jobs.understood) for part in COVERAGE)
    assert demand.table["gpus"].tolist() == [2] * 61
    assert utilization.table["busy"].tolist() == [0.8] * 11
    assert not list(past_exports(settings, START - 9000, START - 5000))


def test_the_query_that_users_are_given_saves_the_same_jobs(settings, tmp_path):
    form = {"query": QUERY, "start": START, "end": END, "step": 300}
    reply = httpx.post(f"{settings.prometheus.url}/api/v1/query_range", data=form)
    (tmp_path / "pods.json").write_bytes(reply.content)
    for found, job in zip(
        summary(read_file(tmp_path / "pods.json", settings, ReadOptions()).table), JOBS, strict=True
    ):
        # A backfill has no staleness markers, so a deleted pod lingers for five minutes.
        assert found == pytest.approx(job, abs=0.1)


def test_the_command_stores_a_period_once(settings, tmp_path):
    write_config(tmp_path, prometheus={"url": settings.prometheus.url})
    assert "Prometheus: 6 jobs in 7 attempts" in gpuplan(tmp_path, "import", "--prometheus", 5).stdout
    again = gpuplan(tmp_path, "import", "--prometheus", 5)
    assert (again.returncode, again.stdout.count("Stored: 0 new, 0 updated")) == (0, 3)
