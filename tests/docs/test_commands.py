"""The `gpuplan` commands in the manual. Each runs here, in test_tutorial.py, or in a test named below."""

import re
import shlex
import shutil

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from gpuplan.cli.app import app
from tests.docs.pages import PAGES, ROOT, TUTORIAL, commands, set_up_tutorial
from tests.harness import forked

COMMANDS = get_command(app).commands
RUN_ELSEWHERE = {
    r"^(up|retrain|rollback)\b": "docs/test_tutorial.py",
    r"^(init slurm|watchdog|compare)\b": "live/test_first_steps.py",
    r"^init kubernetes": "live/test_helm_chart.py",
    r"^import (jobs.json|--prometheus)": "live/test_import_guide.py",
    r"^import mine.csv": "cli/test_import_guide.py",
    r"\bJOB\b": "cli/test_directives.py",
}
SHOWN = list(dict.fromkeys(line for page in PAGES for line in commands(page)))
# This keeps replays quick. It holds the guide's failure and spike, and has jobs in each of its quarters.
SHORT_PERIOD = ["--from", "2026-03-09T12:00Z", "--until", "2026-03-11T12:00Z"]


def run_here(page):
    return [line for line in commands(page) if not any(re.search(other, line) for other in RUN_ELSEWHERE)]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """The tutorial's folder, after its imports and one planned step."""
    folder = tmp_path_factory.mktemp("tutorial")
    set_up_tutorial(folder)
    for line in [*(line for line in commands(TUTORIAL) if line.startswith("import")), "replan"]:
        assert forked(folder, *shlex.split(line)).returncode == 0
    return folder


@pytest.mark.parametrize("line", SHOWN)
def test_a_shown_command_parses(line):
    name, *arguments = shlex.split(line)
    assert COMMANDS[name].make_context(name, arguments).args == []


@pytest.mark.parametrize(("pattern", "test"), RUN_ELSEWHERE.items())
def test_each_command_that_runs_elsewhere_is_still_shown(pattern, test):
    assert any(re.search(pattern, line) for line in SHOWN)
    assert "tests.docs.pages" in (ROOT / "tests" / test).read_text()


@pytest.mark.parametrize("page", [page for page in PAGES if page != TUTORIAL and run_here(page)])
def test_a_pages_commands_run_in_order(page, imported, tmp_path, monkeypatch):
    folder = shutil.copytree(imported, tmp_path / "clone", symlinks=True)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("GPUPLAN_CONFIG", raising=False)
    for line in run_here(page):
        name, *_ = arguments = shlex.split(line)
        period = SHORT_PERIOD if name in ("replay", "size") else []
        if name == "size":  # Prefect reads its server's address once in a process.
            done = forked(folder, *arguments, *period)
            status, output = done.returncode, done.stdout + done.stderr
        else:
            result = CliRunner().invoke(app, arguments + period, catch_exceptions=False)
            status, output = result.exit_code, result.output
        assert (status, bool(output)) == (0, True), f"gpuplan {line}\n{output}"
        if name in ("report", "replay", "size"):
            assert (folder / re.search(r"Report: (.*)", output)[1]).exists(), line
