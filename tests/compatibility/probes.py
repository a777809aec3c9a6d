"""Ways to observe gpuplan from outside, shared by these tests and by the scripts that write their fixtures.

Every release runs this module, so it must import nothing from gpuplan.
"""

import csv
import io
import json
import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from enum import EnumType
from importlib.metadata import entry_points
from pathlib import Path
from typing import Literal, NamedTuple, get_args, get_origin
from unittest.mock import patch

import httpx
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

RELEASE = Path(__file__).with_name("release_0_1")
# MLflow stores absolute paths, so the fixtures are written here and relocated when they are unpacked.
WRITTEN_IN = Path("/var/tmp/gpuplan-synthetic")
NOW = 1_741_003_260.0  # Monday 3 March 2025, 12:01 UTC: the last cycle of both stored installations.
TOKEN = "synthetic-token-0123456789"
PATIENCE_SECONDS = 300

ESTIMATE = "estimate lora --params 8B --tokens 200M --set seq_len=4096 --gpus 2 --price 2 --team research"
# The installation that each runs in, and its command line.
JSON_COMMANDS = {
    "estimate": ("simulated", f"{ESTIMATE} --json"),
    "status": ("connected", "status --json"),
    "explain a running job": ("connected", "explain train --json"),
    "explain a job that is backed off": ("connected", "explain stuck --json"),
    "explain an ended job": ("connected", "explain ended --json"),
    "compare": ("connected", "compare --days 3650 --json"),
}
JSON_ROUTES = [
    "/api/v1/status",
    "/api/v1/jobs",
    "/api/v1/jobs/imaging/later",
    "/api/v1/plan",
    "/api/v1/audit",
    "/api/v1/estimate?method=lora&params=8B&tokens=200M&set=seq_len=4096&gpu_type=H100&gpus=2&price=2",
    "/health",
]
MODELS = {"run-time": "gpuplan-run-time-synthetic", "demand": "gpuplan-demand-synthetic"}
PLAIN_MLFLOW = """
import json, sys, mlflow, pandas as pd
mlflow.set_tracking_uri(sys.argv[1])
jobs = {
    "id": ["ended", "plain", "described"],
    "submitted": ["2025-03-03T09:00Z", "2025-03-03T12:00Z", "2025-03-03T12:00Z"],
    "gpus": [1, 1, 4],
    "run_seconds": [600, None, None],
    "team": ["research", "research", "product"],
    "kind": [None, None, "training"],
    "limit_seconds": [None, 86400, None],
    "params_b": [None, None, 8],
    "variant": [None, None, "lora"],
    "tokens": [None, None, 2e8],
}
times = pd.date_range("2025-02-17", periods=336, freq="h")
demand = {"time": times, "service": "chat", "gpus": 1 + times.hour % 12 / 4 + times.day % 3 / 4}
forecasts = {}
for name, table in zip(sys.argv[2:], [jobs, demand]):
    forecast = mlflow.pyfunc.load_model(f"models:/{name}@champion").predict(pd.DataFrame(table))
    rows = forecast.iloc[:: 1 + len(forecast) // 3]
    forecasts[name] = json.loads(rows.to_json(orient="records", date_format="iso"))
print(json.dumps(forecasts))
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    """Run the installed `gpuplan` command in this process."""
    [command] = entry_points(group="console_scripts", name="gpuplan")
    out, err, status = io.StringIO(), io.StringIO(), 0
    argv = ["gpuplan", *map(str, arguments)]
    with patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            command.load()()
        except SystemExit as stop:
            status = stop.code or 0
    return Result(status, out.getvalue(), err.getvalue())


def output(*arguments):
    """What a command prints. It must succeed."""
    result = run(*arguments)
    assert result.status == 0, result.err
    return result.out


def json_output(name, folder):
    installation, line = JSON_COMMANDS[name]
    return json.loads(output(*line.split(), "--config", folder / installation / "gpuplan.yaml"))


def command_line(app):
    """Each command's parameters. An option is listed under each of its flags, an argument by its position."""
    root = typer.main.get_command(app)
    return {name: _parameters(command) for name, command in {"": root, **root.commands}.items()}


def _parameters(command):
    found, position = {}, 0
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            names, position = [f"argument {position}"], position + 1
        facts = {
            "required": parameter.required,
            "takes_value": not getattr(parameter, "is_flag", False),
            "repeats": parameter.multiple or parameter.nargs == -1,
            "variable": parameter.envvar,
            "default": None if parameter.default is None else str(parameter.default),
            "choices": dict.fromkeys(_choices(parameter.type_descriptor.annotation), True),
        }
        found |= dict.fromkeys(names, facts)
    return found


def _choices(annotation):
    if isinstance(annotation, EnumType):
        return [member.value for member in annotation]
    parts = get_args(annotation)
    return parts if get_origin(annotation) is Literal else [name for part in parts for name in _choices(part)]


def fields(value, path=""):
    """The path of every field of a JSON value, with its type unless it is null."""
    found = {path}
    if isinstance(value, dict):
        return found.union(*(fields(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return found.union(*(fields(item, f"{path}[]") for item in value))
    kinds = {bool: "boolean", int: "number", float: "number", str: "text"}
    return found if value is None else {path, f"{path}: {kinds[type(value)]}"}


def files_in(folder):
    """The fields of each JSON file and the columns of each CSV file. Of any other, only its name."""
    found = {}
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        found[path.name] = []
        if path.suffix == ".json":
            found[path.name] = sorted(fields(_without_prose(json.loads(path.read_text()))))
        elif path.suffix == ".csv":
            found[path.name] = next(csv.reader(path.read_text(encoding="utf-8-sig").splitlines()))
    return found


def _without_prose(document):
    """A report's notes are keyed by headings, which are text for people."""
    return document | {"notes": {}} if "notes" in document else document


def rows(database, query):
    with closing(sqlite3.connect(database)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(query)]


def environment(**extra):
    """The developer's own installation, Prefect and MLflow must stay out of reach."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("GPUPLAN_", "PREFECT_", "MLFLOW_"))}
    return kept | {"DO_NOT_TRACK": "true", "MLFLOW_DISABLE_TELEMETRY": "true"} | extra


def plain_mlflow_forecasts(state_dir):
    """What both champions predict in a new process, which has imported nothing from gpuplan."""
    uri = f"sqlite:///{state_dir}/mlflow/mlflow.db"
    command = [sys.executable, "-c", PLAIN_MLFLOW, uri, *MODELS.values()]
    printed = subprocess.check_output(command, cwd=state_dir, env=environment(), text=True)
    return json.loads(printed.splitlines()[-1])


@contextmanager
def running(module, config, **variables):
    """`python -m MODULE CONFIG`, until the block ends."""
    with subprocess.Popen([sys.executable, "-m", module, config], env=environment(**variables)) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert process.poll() is None, f"{process.args} has ended"
        assert time.monotonic() < deadline, f"{condition.__name__} never held"
        time.sleep(0.1)


@contextmanager
def web_client(config):
    """A client of `python -m gpuplan.web`, which runs with a token on a free port of the loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    served = config.with_name("served.yaml")
    served.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"web": {"port": port}}))
    url, headers = f"http://127.0.0.1:{port}", {"authorization": f"Bearer {TOKEN}"}
    with (
        running("gpuplan.web", served, GPUPLAN_API_TOKEN=TOKEN) as process,
        httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client,
    ):

        def answers():
            with suppress(httpx.ConnectError):
                return client.get("/health")

        wait_for(answers, process)
        yield client


def metrics(client):
    """Each series, as its type, name and labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return sorted(
        " ".join([family.type, sample.name, *(f"{k}={v}" for k, v in sorted(sample.labels.items()))])
        for family in families
        for sample in family.samples
    )


def route_parameters(client):
    """For each route, whether each of its parameters is required."""
    paths = client.get("/openapi.json").json()["paths"]
    return {
        path: {parameter["name"]: parameter["required"] for parameter in methods["get"].get("parameters", ())}
        for path, methods in paths.items()
    }
