"""Running the real `gpuplan` command, as a user would."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import httpx
import psutil
import yaml

GPUPLAN = str(Path(sys.executable).with_name("gpuplan"))
MAIN = "from gpuplan.cli.app import main; main()"
ROOT = Path(__file__).parents[1]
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
    """Run the installed command in a new interpreter."""
    return subprocess.run(
        [GPUPLAN, *map(str, arguments)],
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


def forked(folder, *arguments, script=MAIN, **variables):
    """Run the command, or a script, in a process that is forked from one with the slow libraries loaded.

    This saves seconds each time. A test of what happens while Python starts or exits needs `gpuplan`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preload"])
    arguments = list(map(str, arguments))
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with NamedTemporaryFile("r") as out, NamedTemporaryFile("r") as err:
        process = context.Process(
            target=_run, args=(script, arguments, folder, variables, [out.name, err.name])
        )
        # The first start also starts the fork server, which keeps this environment.
        with patch.dict(os.environ, environment(PYTHONPATH=search_path), clear=True):
            process.start()
        try:
            process.join(PATIENCE_SECONDS)
            assert process.exitcode is not None, f"{arguments} never ended"
        finally:
            process.kill()
        return subprocess.CompletedProcess(arguments, process.exitcode, out.read(), err.read())


def _run(script, arguments, folder, variables, outputs):
    os.chdir(folder)
    os.environ.update(variables)
    for stream, path in zip((sys.stdout, sys.stderr), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY), stream.fileno())
    sys.argv = ["gpuplan", *arguments]
    exec(script, {"__name__": "__main__"})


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
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition.__name__} never held"
        time.sleep(pause)
        pause = min(2 * pause, 1)
    return result


def alive(processes):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, processes))


def call(port, path, body=None, method=None):
    """A server's answer. Prefect answers 503 while its SQLite is busy, and expects to be asked again."""
    method = method or ("GET" if body is None else "POST")
    url, like_a_browser = f"http://127.0.0.1:{port}{path}", {"accept": "text/html, */*"}
    # Nothing here speaks TLS, and loading the certificates would take longer than the call.
    with httpx.Client(timeout=60, trust_env=False, follow_redirects=True, verify=False) as client:
        for pause in (0.1, 0.2, 0.5, 1, 2, 4, 8, 0):
            response = client.request(method, url, json=body, headers=like_a_browser)
            if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                break
            time.sleep(pause)
    return response.raise_for_status()
