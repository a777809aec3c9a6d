"""A real Prometheus on loopback, filled with synthetic metrics.

    prometheus.serve(vllm("chat", lambda time: 2.5, since, until))
    settings = {"prometheus": {"url": prometheus.url}, ...}

Times may lie in the future, as gpuplan names the time in each query. `serve` replaces all that was served.
"""

import json
import math
import shutil
import socket
import subprocess
import time
from collections import defaultdict

import httpx
import pytest

CONCURRENCY = 32
REQUESTS_PER_SECOND = 4
TOKENS_PER_REQUEST = 500
FIRST_TOKEN_BUCKETS = (0.5, 2.5, 10, 40, math.inf)
LOGIN = "planner", "sésame: ouvre toi"
LOGIN_BCRYPT = "$2b$04$kZFR0YE5gfn83ZxE42BhMOcnifMQ/Q7gdVbVHHWblwGFMD9YyH3iK"


def series(name, labels, points):
    """One series of (time, value), to pass to `serve`."""
    text = ",".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items())
    return [f"{name}{{{text}}} {value} {at:.3f}\n" for at, value in points]


def vllm(model, wanted, since, until, replicas=None, every=60, first_token=None, restarts=()):
    """A service whose demand is `wanted(time)` replicas' worth, or None while nothing is scraped.

    It has `replicas(time)` replicas, by default enough, and the rest of the demand waits.
    With `first_token(time)`, in seconds, it has that histogram. Its counters reset at each of `restarts`.
    """
    points, counters = defaultdict(list), defaultdict(float)
    for at in range(int(since // every * every), int(until) + 1, every):
        if any(at - every < restart <= at for restart in restarts):
            counters.clear()
        if (demand := wanted(at)) is None:
            continue
        count = replicas(at) if replicas else max(math.ceil(demand), 1)
        for pod in range(count):
            busy = min(demand / count, 1)
            points["num_requests_running", pod, None].append((at, busy * CONCURRENCY))
            points["num_requests_waiting", pod, None].append((at, (demand / count - busy) * CONCURRENCY))
            served = busy * REQUESTS_PER_SECOND * every
            gains = {
                ("request_success_total", pod, None): served,
                ("prompt_tokens_total", pod, None): served * TOKENS_PER_REQUEST * 0.8,
                ("generation_tokens_total", pod, None): served * TOKENS_PER_REQUEST * 0.2,
            }
            for bound in FIRST_TOKEN_BUCKETS if first_token else ():
                gains["time_to_first_token_seconds_bucket", pod, bound] = served * (first_token(at) <= bound)
            for key, gain in gains.items():
                counters[key] += gain
                points[key].append((at, counters[key]))
        # A backfill has no staleness markers, so a replica that has gone would seem to keep its last load.
        for (name, pod, _), values in points.items():
            if pod >= count and name.startswith("num_") and values[-1][1]:
                values.append((at, 0))
    lines = []
    for (name, pod, bound), values in points.items():
        bucket = {"le": str(bound).replace("inf", "+Inf")} if bound else {}
        lines += series(f"vllm:{name}", {"model_name": model, "pod": f"replica-{pod}", **bucket}, values)
    return lines


def paired(lines, label="prometheus_replica"):
    """The series as a pair of servers has them: each twice, with one more label."""
    return [
        line.replace("{", f'{{{label}="{server}",', 1).replace(",}", "}") for server in "ab" for line in lines
    ]


class PrometheusRig:
    """With `wants_login`, it answers only to the basic login `LOGIN`."""

    def __init__(self, folder, wants_login=False):
        self._folder, self._process = folder, None
        self._login = LOGIN if wants_login else None
        users = {LOGIN[0]: LOGIN_BCRYPT} if wants_login else {}
        (folder / "web.yml").write_text(json.dumps({"basic_auth_users": users}))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url = f"http://{self._address}"
        (folder / "prometheus.yml").write_text("scrape_configs: []\n")

    def serve(self, *histories):
        self.stop()
        data, source = self._folder / "data", self._folder / "series.openmetrics"
        shutil.rmtree(data, ignore_errors=True)
        source.write_text("".join(line for lines in histories for line in lines) + "# EOF\n")
        backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=2000h"]
        subprocess.run([*backfill, "-q", source, data], check=True, timeout=120)
        self.start()

    def start(self):
        if self._process:
            return
        command = [
            "prometheus",
            f"--config.file={self._folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={self._folder / 'data'}",
            "--storage.tsdb.retention.time=10y",
            f"--web.listen-address={self._address}",
            f"--web.config.file={self._folder / 'web.yml'}",
        ]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        with httpx.Client(trust_env=False) as http:
            while self._process.poll() is None and time.monotonic() < deadline:
                try:
                    if http.get(f"{self.url}/-/ready", auth=self._login).is_success:
                        return
                except httpx.TransportError:
                    pass
                time.sleep(0.05)
        self.stop()
        raise RuntimeError(f"Prometheus did not start:\n{(self._folder / 'log').read_text()}")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Not yet running: call `serve`."""
    rig = PrometheusRig(tmp_path_factory.mktemp("prometheus"))
    yield rig
    rig.stop()
