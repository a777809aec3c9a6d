"""The operator's commands as they are typed, on the simulated cluster."""

import json

import pytest

from tests.harness import MAIN, forked, write_config


@pytest.fixture
def gpuplan(tmp_path):
    write_config(tmp_path)
    script, variables = (
        f"import time; time.tzset(); {MAIN}",
        {"TZ": "Europe/Berlin", "GPUPLAN_ACTOR": "on-call"},
    )
    return lambda line: forked(tmp_path, *line.split(), script=script, **variables)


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
