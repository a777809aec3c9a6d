"""Synthetic vLLM and DCGM metrics, read from a real Prometheus."""

import math
from dataclasses import replace

import pytest

from gpuplan.config.settings import Settings
from gpuplan.controller.sampling import keep_samples
from gpuplan.ingest.jobs import job_table
from gpuplan.installation import open_installation
from gpuplan.integrations.prometheus.source import Prometheus
from gpuplan.model.errors import OutageError
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import DAY, HOUR, MINUTE
from gpuplan.storage.utilization import Utilization
from tests.live.prometheus_rig import REQUESTS_PER_SECOND, TOKENS_PER_REQUEST, prometheus, series, vllm  # noqa: F401

NOW = 1_772_409_600
RECENT = NOW - 2 * HOUR, NOW
ODD_NAME = 'org/"mödel"\\ } 🙂'
CAPACITIES = [
    {},
    {"replica_requests_per_second": REQUESTS_PER_SECOND},
    {"replica_tokens_per_second": REQUESTS_PER_SECOND * TOKENS_PER_REQUEST},
]


def gauge(name, value, since=NOW - HOUR, **labels):
    return series(name, labels, ((at, value) for at in range(int(since), NOW + 1, 60)))


@pytest.fixture(scope="module")
def server(prometheus):  # noqa: F811
    whole = {"Hostname": "n-0", "gpu": "0", "pod": "dcgm-exporter-x", "namespace": "gpu-operator"}
    owned = {**whole, "exported_pod": "train-1", "exported_namespace": "vision"}
    mig = {"hostname": "n-1", "gpu": "0", "hpc_job": "17"}
    prometheus.serve(
        vllm("calm", lambda _: 1.5, *RECENT, first_token=lambda _: 0.3),
        vllm(ODD_NAME, lambda _: 1, *RECENT),
        vllm("overloaded", lambda _: 6, *RECENT, replicas=lambda _: 2),
        vllm("slow", lambda _: 1, *RECENT, first_token=lambda _: 20),
        vllm("restarted", lambda _: 2, *RECENT, restarts=[NOW - HOUR]),
        vllm("silent", lambda at: 1 if at < NOW - 3 * MINUTE else None, *RECENT),
        vllm("patchy", lambda at: None if NOW - HOUR < at < NOW - HOUR / 2 else 1, *RECENT),
        gauge("vllm:num_requests_running", 48, NOW - 30 * DAY, model_name="old"),
        gauge("vllm:num_requests_waiting", 0, NOW - 30 * DAY, model_name="old"),
        gauge("gateway_gpus", 3),
        gauge("DCGM_FI_DEV_GPU_UTIL", 80, **owned),
        gauge("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", 0.25, **owned),
        gauge("DCGM_FI_DEV_FB_USED", 40960, **owned),
        gauge("DCGM_FI_DEV_GPU_UTIL", 0, **{**whole, "gpu": "1"}),
        gauge("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 0.5, **mig, GPU_I_ID="1"),
        gauge("DCGM_FI_PROF_GR_ENGINE_ACTIVE", 0.125, **mig, GPU_I_ID="2"),
    )
    return prometheus


def service(name, **more):
    return {"name": name, "min_gpus": 2, "max_gpus": 8, "swap_cap": 2, **more}


def connect(server, *services):
    nodes = [{"name": "n", "count": 2, "gpus": 16}]
    settings = Settings(nodes=nodes, services=services, prometheus={"url": server.url})
    return Prometheus(settings), *settings.services


def demand(server, described, since=NOW - 90 * MINUTE):
    source, settings = connect(server, described)
    return {sample.time: sample.gpus for sample in source.demand(settings, since, NOW)}


def test_thirty_days_at_a_sample_a_minute_arrive_whole(server):
    gpus = demand(server, service("old"), since=NOW - 30 * DAY)
    assert list(gpus) == list(range(int(NOW - 30 * DAY) + 60, NOW + 1, 60))
    assert set(gpus.values()) == {1.5}


def test_reading_on_from_a_mark_neither_skips_nor_repeats(server):
    source, calm = connect(server, service("calm"))
    for mark in (NOW - 600, NOW - 571.5):
        pieces = [*source.demand(calm, NOW - HOUR, mark), *source.demand(calm, mark, NOW)]
        assert pieces == source.demand(calm, NOW - HOUR, NOW)


@pytest.mark.parametrize("capacity", CAPACITIES)
def test_overload_does_not_hide_demand(server, capacity):
    gpus = demand(server, service("overloaded", replica_gpus=2, **capacity))
    assert list(gpus.values()) == pytest.approx([12] * 90)


@pytest.mark.parametrize("capacity", CAPACITIES[1:])
def test_a_counter_reset_makes_no_false_peak(server, capacity):
    gpus = demand(server, service("restarted", **capacity))
    assert len(gpus) == 90
    assert max(gpus.values()) == pytest.approx(2)


def test_silence_and_nan_are_gaps_and_never_zeros(server):
    gpus = demand(server, service("patchy"))
    assert set(gpus.values()) == {1}
    assert not [at for at in gpus if NOW - 56 * MINUTE <= at < NOW - 30 * MINUTE]
    assert demand(server, service("own", metrics={"query": "gateway_gpus * 0 / 0"})) == {}
    assert demand(server, service("unknown")) == {}


def test_a_model_name_stays_text(server):
    odd = service("odd", metrics={"model": ODD_NAME, "replica_concurrency": 16})
    assert set(demand(server, odd).values()) == {2}


def test_a_queue_slow_first_tokens_or_too_few_gpus_saturate_a_service(server):
    own = service("own", metrics={"query": "gateway_gpus # from the gateway"})
    source, *_ = connect(server, service("calm"), service("overloaded"), service("slow"), own)
    health = source.health(NOW, {name: {"n-0": 8} for name in ("calm", "overloaded", "slow", "own")})
    assert (health.saturated, health.metrics_stale) == ({"overloaded", "slow"}, set())
    assert source.health(NOW, {"calm": {"n-0": 1}, "own": {"n-0": 2}}).saturated >= {"calm", "own"}


def test_missing_or_stale_demand_is_reported_and_blinds_only_its_service(server):
    broken = service("broken", metrics={"query": "rate("})
    source, *_ = connect(server, service("calm"), service("silent"), service("unknown"), broken)
    health = source.health(NOW, {})
    assert (health.metrics_stale, health.saturated) == ({"silent", "unknown", "broken"}, set())
    assert "silent's demand is missing or stale" in health.warnings[0]
    assert "parse error" in health.warnings[2]
    assert health.readings["calm"].wanted == 1.5


def test_a_reading_is_what_the_replicas_left_unmet_up_to_the_peak(server):
    own = service("own", metrics={"query": "gateway_gpus"})
    source, *_ = connect(server, service("overloaded", max_gpus=5), own)
    source.health(NOW - 10 * MINUTE, {"own": {"n-0": 2}})
    readings = source.health(NOW + 5, {"own": {"n-0": 8}}).readings
    assert {name: (r.wanted, r.unmet) for name, r in readings.items()} == {
        "overloaded": (5, 3),
        "own": (3, 1),
    }


def test_an_outage_blinds_every_service_until_it_ends(server):
    source, calm = connect(server, service("calm"))
    assert not source.health(NOW, {}).metrics_stale
    server.stop()
    try:
        health = source.health(NOW, {})
        assert health.metrics_stale == {"calm"} and "did not answer" in health.warnings[0]
        assert [finding.level for finding in source.check(NOW)] == ["error"]
        with pytest.raises(OutageError):
            source.demand(calm, *RECENT)
    finally:
        server.start()
    assert not source.health(NOW, {}).metrics_stale


def test_utilization_names_each_gpu_or_slice_and_its_owner(server):
    (source,) = connect(server)
    table = source.utilization(NOW - 2 * DAY, NOW, 5 * MINUTE)
    assert len(table) == 4 * 13
    assert table.tail(4).drop(columns=["time", "cpu", "step_seconds"]).replace(
        math.nan, None
    ).to_numpy().tolist() == [
        ["n-0", "0", "", "vision", "train-1", "", 0.8, 0.25, 40],
        ["n-0", "1", "", "", "", "", 0, None, None],
        ["n-1", "0", "1", "", "", "17", 0.5, None, None],
        ["n-1", "0", "2", "", "", "17", 0.125, None, None],
    ]
    assert source.utilization(NOW, NOW).dtypes.equals(table.dtypes)


def test_samples_are_stored_from_a_mark_with_their_jobs(server, tmp_path):
    nodes = [{"name": "n", "count": 2, "gpus": 16}]
    settings = Settings(nodes=nodes, prometheus={"url": server.url}, state_dir=tmp_path)
    train = Attempt(
        JobSpec("vision/pod/train-1", 1, submitted=NOW - DAY), NOW - DAY, ended=NOW, outcome="completed"
    )
    with open_installation(settings) as simulated:
        store, counts = Utilization(simulated.engine, "real"), []
        for now in (NOW - HOUR / 2, NOW, NOW):
            real = replace(simulated, origin="real", clock=lambda now=now: now)
            real.history.add_jobs(job_table([train], (), now))
            keep_samples(real)
            counts.append(len(store.read()))
        whole = Prometheus(settings).utilization(NOW - DAY, NOW)
        assert 0 < counts[0] < counts[1] == counts[2] == len(whole)
        assert set(store.read()["job"]) == {"", "17", train.job.id}


def test_the_check_passes_a_sound_service_and_lists_the_models_for_a_misnamed_one(server):
    source, _ = connect(server, service("old", metrics={"replica_concurrency": 32}))
    assert {finding.level for finding in source.check(NOW)} == {"ok"}
    source, _ = connect(server, service("clam"))
    (error,) = (finding for finding in source.check(NOW) if finding.level == "error")
    assert "metrics.model" in error.fix and "calm" in error.fix
