"""The package as a user's script, type checker and notebook meet it."""

import re
import shutil
import subprocess
import sys

import nbformat
from nbclient import NotebookClient

import gpuplan
from tests.api.builders import CONFIG, content, job_frame
from tests.docs.pages import ROOT, blocks
from tests.harness import PATIENCE_SECONDS, environment, write_config

PAGE, NOTEBOOK = "docs/guides/python.md", ROOT / "examples/tour.ipynb"
EXAMPLES = "".join(blocks(PAGE, "python"))
FUNCTIONS_AFTER_IMPORTS = """
import importlib, inspect, pkgutil, sys, gpuplan
assert not {"numpy", "pydantic"} & set(sys.modules)
gpuplan.__path__.append("left-behind")
inner = [module.name for module in pkgutil.iter_modules(gpuplan.__path__)]
inner += [name.split(".")[1] for name in gpuplan.compat.OLD_MODULES]
assert not set(inner) & set(gpuplan.__all__)
for name in ("replay", "plan", "estimate", "cli.replay", "cli.plan", "simulation.replay", "history.jobs"):
    importlib.import_module(f"gpuplan.{name}")
from gpuplan import *
assert all(map(inspect.isfunction, [gpuplan.replay, gpuplan.plan, gpuplan.estimate, replay, plan, estimate]))
"""


def run_script(folder, text):
    (folder / "script.py").write_text(text)
    command = [sys.executable, "-W", "error::FutureWarning", "script.py"]
    ended = subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def test_the_manuals_examples_run_in_a_script_with_no_guard(tmp_path, empty_mlflow):
    (tmp_path / "data").symlink_to(ROOT / "data")
    write_config(tmp_path, state_dir=str(shutil.copytree(empty_mlflow, tmp_path / "state")))
    with_solvers = """
assert gpuplan.plan(problem, "full", time_limit=60).gap < 0.01
short = gpuplan.Case.from_frames(config | {"end": "2026-03-10T12:00Z"}, case.jobs, case.demand)
print(gpuplan.replay(short, ["full"]))
"""
    printed = run_script(tmp_path, f"print('begun')\n{EXAMPLES}{with_solvers}")
    assert printed.count("begun") == 1
    assert "under gpuplan (with the MILP) the mean wait was" in printed
    assert (tmp_path / "plan.svg").exists()


def test_no_import_hides_a_function(tmp_path):
    for name in ("replay", "plan", "estimate"):  # An upgrade leaves a package's bytecode behind.
        (tmp_path / "left-behind" / name / "__pycache__").mkdir(parents=True)
    run_script(tmp_path, FUNCTIONS_AFTER_IMPORTS)


def test_planning_and_estimating_load_no_slow_library(tmp_path):
    script = f"""
import sys, gpuplan
gpuplan.plan(gpuplan.Problem.from_dict({content()}), "fifo").plot()
gpuplan.estimate("awq", params="8B")
print(*{{"pandas", "mlflow", "prefect", "lightgbm", "numba", "sqlalchemy"}} & set(sys.modules), end="")
"""
    assert run_script(tmp_path, script) == ""


def test_a_users_mypy_accepts_the_examples_and_finds_mistakes(tmp_path):
    mistakes = {
        "gpuplan.plan({})": "arg-type",
        "gpuplan.plan(problem, 'quick')": "arg-type",
        "gpuplan.plan(problem).to_frame(by='gpu')": "arg-type",
        "gpuplan.replay(case, [lambda jobs: [job for job in jobs if job.run_seconds]])": "attr-defined",
        "total: int = gpuplan.replay(case).to_frame()": "assignment",
        "gpuplan.estimate(params='8B')": "call-arg",
        "gpuplan.load_cases": "attr-defined",
    }
    (tmp_path / "user.py").write_text(EXAMPLES + "\n".join(mistakes))
    # No public type comes from these libraries, which take mypy long to read.
    slow = "mlflow prefect sqlalchemy alembic kubernetes lightgbm numba pandera rich holidays httpx"
    skipped = ",".join(f"{name}.*" for name in slow.split())
    (tmp_path / "mypy.ini").write_text(f"[mypy]\n[mypy-{skipped}]\nfollow_imports = skip\n")
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = [(int(line), code) for line, code in re.findall(r"(?m)^.*:(\d+): error: .*\[(.*)\]$", printed)]
    assert found == list(enumerate(mistakes.values(), EXAMPLES.count("\n") + 1)), printed


def quoted_in(thing):
    return set(re.findall(r"`(\w+)(?:\(\))?`", thing.__doc__))


def test_a_plan_has_every_member_that_its_docstring_promises():
    plan = gpuplan.plan(gpuplan.Problem.from_dict(content(nodes=[{"name": "n", "gpus": 12}])), "fifo")
    entries = plan.jobs[0], plan.waiting[0], plan.waits[0], plan.services[0]
    assert quoted_in(gpuplan.Plan) <= {name for thing in (plan, *entries) for name in dir(thing)}


def test_the_docstring_of_each_table_names_its_columns_and_no_others():
    plan = gpuplan.plan(gpuplan.Problem.from_dict(content()), "fifo")
    result = gpuplan.replay(gpuplan.Case.from_frames(CONFIG, job_frame()), ["fifo"])
    estimate = gpuplan.estimate("awq", params="8B")
    assert quoted_in(plan.to_frame) == {*plan.to_frame(), *plan.to_frame("service")}
    assert quoted_in(result.to_frame) == {
        *result.to_frame(),
        *result.to_frame("job"),
        *result.to_frame("service"),
    }
    assert quoted_in(estimate.to_frame) == set(estimate.to_frame())


def test_the_package_lists_only_its_public_names():
    assert dir(gpuplan) == sorted(gpuplan.__all__)


def test_the_notebook_runs_in_a_real_kernel(tmp_path, monkeypatch):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "clear its outputs"
    assert "synthetic" in notebook.cells[0].source

    for variable in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):  # Not the developer's own kernels or profile.
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    NotebookClient(
        notebook,
        timeout=PATIENCE_SECONDS,
        startup_timeout=PATIENCE_SECONDS,
        resources={"metadata": {"path": str(tmp_path)}},
    ).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/svg+xml" in data for data in shown) == 2
    assert any("least_work_first" in data.get("text/html", "") for data in shown)
