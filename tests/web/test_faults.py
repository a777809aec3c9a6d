"""A broken configuration and failing cycles show wherever an operator looks, until they are put right."""

import json
from contextlib import closing

import pytest

from gpuplan.controller import loop as loop_module
from gpuplan.controller.loop import EventLoop
from gpuplan.simulation.persistent_cluster import PersistentCluster
from gpuplan.training.champions import Models
from tests.compatibility.probes import output, web_client
from tests.installations import config_of, small_cluster


def seen_by(client, config, words, metric):
    """What each place says of a fault."""
    health = client.get("/health")
    return {
        "status": any(words in w for w in json.loads(output("status", "--json", "-c", config))["warnings"]),
        "overview": words in client.get("/").text,
        "queue": words in client.get("/queue").text,
        "health": health.status_code == 503 and not all(health.json().values()),
        "metric": metric in client.get("/metrics").text.splitlines(),
    }


def test_each_fault_is_told_everywhere_and_clears(tmp_path, monkeypatch):
    monkeypatch.setattr(loop_module, "load_models", lambda _: Models())
    original = config_of(small_cluster(tmp_path), tmp_path)
    config = original.with_name("served.yaml")
    broken = "not valid YAML", "gpuplan_configuration_valid 0.0"
    failing = "The last 2 cycles have failed", "gpuplan_failing_cycles 2.0"
    with web_client(original) as client, closing(EventLoop(config)) as loop:
        loop.tick()
        good = config.read_text()
        config.write_text("nodes: [")
        assert set(seen_by(client, config, *broken).values()) == {True}
        config.write_text(good)
        assert set(seen_by(client, config, *broken).values()) == {False}

        with monkeypatch.context() as faulty:
            faulty.setattr(PersistentCluster, "observe", lambda *_: 1 / 0)
            for is_told in (False, True):
                with pytest.raises(ZeroDivisionError):
                    loop.tick()
                assert set(seen_by(client, config, *failing).values()) == {is_told}
        assert "FAILING since" in output("status", "-c", config)
        loop.tick()
        assert set(seen_by(client, config, *failing).values()) == {False}
