"""Captured replies of Prometheus, and a server that wants a token or is no Prometheus at all."""

import socket
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from gpuplan.config.connections import PrometheusSettings
from gpuplan.config.documents import validate
from gpuplan.integrations.prometheus.dcgm import utilization_table
from gpuplan.integrations.prometheus.replies import read_reply, total
from gpuplan.integrations.prometheus.source import Prometheus
from gpuplan.model.errors import InputError
from tests.scheduler.builders import NOW, chat, cluster


@pytest.fixture
def captured(reference_data):
    folder = reference_data / "data/formats/prometheus-2.42"
    return lambda name: read_reply((folder / f"{name}.json").read_bytes(), name)


def test_a_rate_is_read_as_numbers(captured):
    (series,) = captured("vllm_rate")
    assert (series.labels, series.values[1767139200]) == ({"model_name": "m"}, 5)


@pytest.mark.parametrize("name", ["nan", "empty_rate_window_too_short"])
def test_nan_and_an_empty_reply_are_gaps(captured, name):
    assert total(captured(name)) == {}


@pytest.mark.parametrize(("name", "reason"), [("bad_query", "parse error"), ("too_many_points", "11,000")])
def test_a_refusal_gives_its_reason(captured, name, reason):
    with pytest.raises(InputError, match=reason):
        captured(name)


def test_percentages_become_shares_of_each_gpu(captured):
    series = captured("gpu_util")
    table = utilization_table({"DCGM_FI_DEV_GPU_UTIL": series})
    assert len(table) == 13 * len(series)
    assert table.loc[0, ["node", "gpu", "busy"]].tolist() == ["n1", "0", 0.37]
    assert table["tensor"].isna().all()


@pytest.mark.parametrize("content", [b"", b"<html>", b"[]", b"\xff", b'{"status": "success", "data": {}}'])
def test_anything_else_is_named_as_no_reply(content):
    with pytest.raises(InputError, match="saved: is not a reply"):
        read_reply(content, "saved")


def test_an_address_with_a_password_is_refused_and_not_repeated():
    with pytest.raises(InputError, match="token_env") as refusal:
        validate(PrometheusSettings, {"url": "http://me:secret@127.0.0.1"}, "file")
    assert "secret" not in str(refusal.value)


class Guarded(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        allowed = self.headers["Authorization"] == "Bearer sesame"
        self.send_response(200 if allowed else 401)
        self.end_headers()
        self.wfile.write(b'{"status": "success", "data": {"result": []}}' if allowed else b"Unauthorized")


@pytest.mark.parametrize(
    ("token", "said"), [("sesame\n", "answers"), ("other", "valid token"), ("", "no token")]
)
def test_the_token_comes_from_the_environment(monkeypatch, token, said):
    monkeypatch.setenv("METRICS_TOKEN", token)
    with HTTPServer(("127.0.0.1", 0), Guarded) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            address = {"url": f"http://127.0.0.1:{server.server_port}", "token_env": "METRICS_TOKEN"}
            assert said in Prometheus(cluster(chat(), prometheus=address)).check(NOW)[0].what
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SSL_CERT_FILE", "/nonexistent.pem"),
        ("SSL_CERT_FILE", __file__),
        ("HTTPS_PROXY", "ftp://me:secret@127.0.0.1"),
        ("HTTP_PROXY", "http://me:secret@127.0.0.1:port"),
    ],
)
def test_a_bad_proxy_or_certificate_is_an_outage_that_names_its_variable(monkeypatch, variable, value):
    for name in ("http_proxy", "https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        source = Prometheus(
            cluster(chat(), prometheus={"url": f"http://127.0.0.1:{closed.getsockname()[1]}"})
        )
        [found], health = source.check(NOW), source.health(NOW, {})
    assert (found.level, health.metrics_stale) == ("error", {"chat"})
    assert variable in found.what and variable in health.warnings[0]
    assert "secret" not in found.what
