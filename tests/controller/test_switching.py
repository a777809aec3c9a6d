"""`pause`, `resume` and `release` when they cannot simply write the planner's switch."""

import shutil

import pytest

from gpuplan.storage.presence import planner_present
from gpuplan.storage.state_folder import position
from tests.compatibility.probes import run
from tests.harness import MAIN, forked
from tests.installations import config_of, small_cluster

# Files can be created but take no byte, as on a full disk. tests/live/test_control.py fills a real one.
WITH_NO_SPACE = f"""
import io, resource, sys
sys.stdout = sys.stderr = io.StringIO()
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
{MAIN}
"""


def test_the_switch_is_set_although_no_byte_can_be_written(config, loop):
    loop.tick()
    for command, expected in [("release", "released"), ("pause", "paused"), ("resume", "running")] * 2:
        assert forked(config.parent, command, script=WITH_NO_SPACE).returncode == 0
        assert position(config.parent) == expected


def test_a_switch_that_cannot_be_written_is_named_with_what_to_do(tmp_path):
    (tmp_path / "file").touch()
    result = run("pause", "-c", config_of(small_cluster(tmp_path / "file"), tmp_path))
    assert (result.status, result.out) == (1, "")
    assert "switch.json: cannot be written" in result.err
    assert "Stop `gpuplan up`" in result.err


@pytest.mark.parametrize("command", ["pause", "resume"])
def test_only_the_planners_own_folder_reaches_it_without_a_shared_database(tmp_path, command):
    def run_with(folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        settings = small_cluster(tmp_path / folder, services=[], slurm={})
        return run(command, "-c", config_of(settings, tmp_path / folder))

    with planner_present(tmp_path / "own"):
        assert run_with("own").status == 0
        shutil.copytree(tmp_path / "own", tmp_path / "copy")
        for result in map(run_with, ["copy", "new"]):
            assert (result.status, result.out, "could not be reached" in result.err) == (1, "", True)
    dead = run_with("own")
    assert (dead.status, "No planner is running" in dead.out) == (0, True)
