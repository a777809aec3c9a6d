"""The last commit, installed as a user would, with the newest dependencies. `make test-install` runs this."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*command, cwd):
    ours = ("GPUPLAN_", "PYTHONPATH", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(UV, "build", "--out-dir", "dist", "clone", cwd=folder)
    return {"wheel": next(folder.glob("dist/*.whl")), "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture
def venv(tmp_path):
    yield tmp_path / "venv"
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)  # Pytest would keep over a gigabyte for each.


@pytest.mark.parametrize(
    ("source", "python"), [("wheel", "3.13"), ("git", "3.11"), ("wheel", "3.11"), ("git", "3.13")]
)
def test_the_demo_runs_outside_the_checkout(sources, source, python, venv, tmp_path):
    run(UV, "venv", "--python", python, venv, cwd=tmp_path)
    run(UV, "pip", "install", "--python", venv, sources[source], cwd=tmp_path)

    # The environment is not activated, as with pipx: its other programs are not on the PATH.
    demo = run(venv / "bin/gpuplan", "demo", cwd=tmp_path)

    assert "Traceback" not in demo.stderr
    assert "Warning" not in demo.stderr
    for made in ("replay/report.html", "report/report.html", "grid.svg", "state/mlflow/mlflow.db"):
        assert (tmp_path / "gpuplan-demo" / made).stat().st_size
