"""The operator's commands as they are typed, on the simulated cluster."""

import json
import shlex

import pytest
import yaml
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.training.champions import Models
from tests.docs.pages import blocks
from tests.harness import MAIN, forked, write_config


@pytest.fixture
def gpuplan(tmp_path):
    write_config(tmp_path)
    script, variables = (
        f"import time; time.tzset(); {MAIN}",
        {"TZ": "Europe/Berlin", "GPUPLAN_ACTOR": "on-call"},
    )
    return lambda line: forked(tmp_path, *line.split(), script=script, **variables)


def test_the_guides_commands_work_on_a_waiting_job(tmp_path):
    def run(line):
        arguments = [*shlex.split(line)[1:], "--config", str(config)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
        return result.stdout

    guide, config = "docs/guides/steer.md", tmp_path / "gpuplan.yaml"
    write_config(tmp_path, simulation={"job_load": 3}, **yaml.safe_load(blocks(guide, "yaml")[0]))
    with open_installation(Settings.load(config)) as installation:
        commit(installation, Models())
    jobs = json.loads(run("gpuplan status --json"))["jobs"]
    job_id = next(job["id"] for job in jobs if job["state"] == "waiting")
    for line in "".join([*blocks(guide, "sh"), blocks("docs/guides/monitor.md", "sh")[0]]).splitlines():
        assert run(line.replace("JOB", job_id))
    logged = json.loads(run(f"gpuplan explain {job_id} --json"))["audit"]
    assert [entry["action"] for entry in logged] == ["priority", "hold", "undo", "approve"]


def test_a_drain_is_listed_until_it_is_undone_and_its_note_stays_text(gpuplan):
    assert "gpuplan undo 1" in gpuplan("drain node-[0-1] --hours 2 --note [red]firmware").stdout
    assert "[red]firmware" in gpuplan("status").stdout
    [drain] = json.loads(gpuplan("status --json").stdout)["directives"]
    assert (drain["subject"], drain["actor"].split()[0]) == ("node-0,node-1", "on-call")
    assert "Undid directive 1" in gpuplan("undo 1").stdout
    assert json.loads(gpuplan("status --json").stdout)["directives"] == []


@pytest.mark.parametrize(
    ("window", "message"),
    [
        ("", "either --until or --hours"),
        ("--until tomorrow", "--until: 'tomorrow' is not a time"),
        ("--hours 1 --from 2027-10-31T02:30", "the clocks change at 2027-10-31T02:30"),
        ("--hours 1 --from 2027-03-28T02:30", "the clocks change at 2027-03-28T02:30"),
        # Berlin is an hour ahead of UTC in winter.
        ("--from 2026-01-05T09:00 --until 2026-01-05T10:00", "ended at 2026-01-05T09:00:00Z"),
    ],
)
def test_a_window_that_is_unclear_or_past_is_refused(gpuplan, window, message):
    result = gpuplan(f"drain node-0 {window}")
    assert (result.returncode, message in result.stderr) == (1, True)
