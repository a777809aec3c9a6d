"""Running the real `gpuplan` command, as a user would."""

import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import yaml

GPUPLAN = str(Path(sys.executable).with_name("gpuplan"))
PATIENCE_SECONDS = 400


def write_config(folder, **changes):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in "abc"]
    document = {
        "nodes": [{"name": "node", "count": 3, "gpus": 8}],
        "services": [{"name": "chat", "min_gpus": 1, "max_gpus": 8, "swap_cap": 2}],
        "planning": {"time_limit_seconds": 1},
        "simulation": {"job_load": 0.6},
        "prefect": {"port": ports[0]},
        "mlflow": {"port": ports[1]},
        "web": {"port": ports[2]},
    }
    (folder / "gpuplan.yaml").write_text(yaml.safe_dump(document | changes))
    return ports


def environment(**extra):
    """The developer's own installation, Prefect and MLflow must stay out of reach."""
    own = ("GPUPLAN_CONFIG", "PREFECT_", "MLFLOW_")
    return {name: value for name, value in os.environ.items() if not name.startswith(own)} | extra


def gpuplan(folder, *arguments, **variables):
    return subprocess.run(
        [GPUPLAN, *map(str, arguments)],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


@contextmanager
def up(folder):
    """A `gpuplan up` that has printed its addresses. They are in its `banner`."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([GPUPLAN, "up"], cwd=folder, env=environment(), **pipes) as process:
        try:
            process.banner = ""
            while "Ctrl-C" not in process.banner:
                process.banner += (line := process.stdout.readline())
                assert line, process.stderr.read()
            yield process
        finally:
            process.terminate()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition.__name__} never held"
        time.sleep(1)
    return result


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def call(port, path, body=None):
    method = "GET" if body is None else "POST"
    with httpx.Client(timeout=60, trust_env=False, follow_redirects=True) as client:
        url, like_a_browser = f"http://127.0.0.1:{port}{path}", {"accept": "text/html, */*"}
        return client.request(method, url, json=body, headers=like_a_browser).raise_for_status()
