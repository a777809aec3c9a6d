"""What a fresh process has loaded and set, once it has imported one of gpuplan's modules."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpuplan

SOURCE = Path(gpuplan.__file__).parent
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
}
USES_PREFECT_OR_MLFLOW = re.compile(
    r'^ *(from|import) (prefect|mlflow)\b|\["(prefect|mlflow)", "server"', re.M
)
SLOW_LIBRARIES = {"mlflow", "prefect", "lightgbm", "numba", "kubernetes"}
REPORTING_BLAS_THREADS = """
import atexit
from threadpoolctl import threadpool_info
from gpuplan.cli.app import main
atexit.register(lambda: print({p["num_threads"] for p in threadpool_info() if p["user_api"] == "blas"}))
main()
"""


def after_importing(*modules):
    """The environment and the loaded modules of a process that began with no variables."""
    script = (
        f"import json, os, sys, {', '.join(modules)}; print(json.dumps([{{**os.environ}}, [*sys.modules]]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env={"PYTHONPATH": str(SOURCE.parent)})
    variables, loaded = json.loads(printed)
    return variables, set(loaded)


def test_telemetry_is_off_before_any_module_imports_or_starts_prefect_or_mlflow():
    users = {path for path in SOURCE.rglob("*.py") if USES_PREFECT_OR_MLFLOW.search(path.read_text())}
    users.remove(SOURCE / "pyfunc.py")  # Only an MLflow that is already running imports it.
    packages = {".".join(path.parent.relative_to(SOURCE.parent).parts) for path in users}
    assert packages >= {"gpuplan.flows", "gpuplan.training", "gpuplan.controller.supervision"}
    for package in packages:
        variables, loaded = after_importing(package)
        assert NO_TELEMETRY.items() <= variables.items(), package
        assert not loaded & {"prefect", "mlflow"}, package


def test_a_program_that_only_plans_keeps_its_own_environment():
    variables, _ = after_importing("gpuplan")
    assert not NO_TELEMETRY.keys() & variables.keys()


@pytest.mark.parametrize(("variables", "threads"), [({}, 1), ({"OPENBLAS_NUM_THREADS": "2"}, 2)])
def test_a_command_uses_one_blas_thread_unless_told_otherwise(variables, threads):
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("It needs OpenBLAS, which starts no more threads than there are cores.")
    problem = SOURCE.parents[1] / "configs" / "scenarios" / "mixed-control.json"
    command = [sys.executable, "-c", REPORTING_BLAS_THREADS, "plan", problem]
    printed = subprocess.check_output(command, env=variables, text=True)
    assert printed.splitlines()[-1] == f"{{{threads}}}"


@pytest.mark.parametrize(
    ("modules", "also_avoided"),
    [
        (["cli.app"], {"numpy", "pandas"}),
        (["controller.estimates"], {"pandas"}),
        (
            ["controller.status.overview", "controller.status.terminal", "cli.terminal"],
            {"jinja2", "plotly"},
        ),
        (["controller.handover", "web.app"], set()),
        (["optimizer.milp.highs"], {"pandas"}),
    ],
    ids=["help", "estimate", "status", "pause and the web server", "the MILP's process"],
)
def test_a_quick_command_loads_no_slow_library(modules, also_avoided):
    _, loaded = after_importing(*(f"gpuplan.{module}" for module in modules))
    assert not loaded & (SLOW_LIBRARIES | also_avoided)
