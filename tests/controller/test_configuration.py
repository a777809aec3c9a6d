"""A configuration that is broken, deleted or pointed elsewhere while the planner runs."""

import json
import shutil
from contextlib import closing

import pytest
import yaml

from gpuplan.config.settings import Settings
from gpuplan.controller.configuration import Configuration
from gpuplan.controller.loop import EventLoop
from gpuplan.model.errors import InputError
from gpuplan.storage.presence import planner_present
from gpuplan.storage.state_folder import carry_over, position, set_position
from tests.compatibility.probes import RELEASE, output, run
from tests.installations import config_of, small_cluster

WINDOW = {"name": "firmware", "start": "2026-03-03T00:00Z", "end": "2026-03-04T00:00Z", "nodes": ["nod-1"]}


def edit(config, **changes):
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | changes))


MISHAPS = {
    "misspelt node": lambda config: edit(config, maintenance=[WINDOW]),
    "broken YAML": lambda config: config.write_text("nodes: ["),
    "emptied": lambda config: config.write_text(""),
    "deleted": lambda config: config.unlink(),
}


@pytest.fixture
def config(tmp_path, no_champions, monkeypatch):
    """Its state folder is not the default one, so only the file says where it is."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "etc").mkdir()
    return config_of(small_cluster(tmp_path / "state"), tmp_path / "etc")


def status_of(config):
    return json.loads(output("status", "--json", "-c", config))


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_switch_and_a_restarted_loop_work_from_the_last_good_configuration(config, loop, clock, mishap):
    good = config.read_text()
    assert loop.tick().mode == "apply"
    MISHAPS[mishap](config)
    for command, mode in [("pause", "paused"), ("release", "released"), ("resume", "apply")]:
        result = run(command, "-c", config)
        assert (result.status, "the last good one stays in force" in result.err) == (0, True)
        assert status_of(config)["mode"] == mode
        with closing(EventLoop(config, clock)) as restarted:
            assert loop.tick().mode == restarted.tick().mode == ("apply" if mode == "apply" else "shadow")
    assert str(config) in status_of(config)["configuration_error"]
    assert "BROKEN" in output("status", "-c", config)
    assert run("up", "-c", config).status == 1
    config.write_text(good)
    assert status_of(config)["configuration_error"] is None


def test_with_no_last_good_configuration_the_switch_says_what_to_do(config):
    config.write_text("nodes: [")
    result = run("pause", "-c", config)
    assert (result.status, "not valid YAML" in result.err, "Stop `gpuplan up`" in result.err) == (
        1,
        True,
        True,
    )


def test_beside_a_file_that_takes_no_copy_it_is_found_at_home_or_by_the_broken_text(config, loop, tmp_path):
    (config.parent / ".gpuplan.yaml.last-good.json").mkdir()  # Root could write to a read-only folder.
    loop.tick()
    good = config.read_text()
    config.unlink()
    assert Configuration(config).load() == loop.settings
    shutil.rmtree(tmp_path / "home")  # As for another user.
    config.write_text(good + "teams: [")
    assert Configuration(config).load() == loop.settings


def test_a_copied_installation_never_falls_back_on_the_originals_state_folder(config, loop, tmp_path):
    loop.tick()
    copy = shutil.copytree(config.parent, tmp_path / "copy") / config.name
    copy.write_text("nodes: [")
    with pytest.raises(InputError):
        Configuration(copy).load()


def test_the_copy_keeps_every_key(tmp_path):
    config = tmp_path / "gpuplan.yaml"
    config.write_text((RELEASE / "every-key.yaml").read_text())
    edit(config, state_dir=".")
    Configuration(config).load()
    good = Settings.load(config)
    config.unlink()
    assert Configuration(config).load() == good


def test_a_new_state_folder_waits_for_a_restart_and_takes_the_pause_along(config, loop, clock, tmp_path):
    loop.tick()
    edit(config, state_dir=str(tmp_path / "new"))
    result = run("pause", "-c", config)
    assert (result.status, "state_dir: cannot change" in result.err) == (0, True)
    assert (loop.tick().mode, (tmp_path / "new").exists()) == ("shadow", False)
    loop.close()
    with closing(EventLoop(config, clock)) as restarted:
        assert (restarted.tick().mode, position(tmp_path / "new")) == ("shadow", "paused")
        output("resume", "-c", config)
        assert restarted.tick().mode == "apply"


def test_naming_another_planners_folder_never_resumes_it_and_commands_then_reach_it(config, loop, tmp_path):
    loop.tick()
    theirs = tmp_path / "theirs"
    set_position(theirs, "paused")
    output("resume", "-c", config)
    edit(config, state_dir=str(theirs))
    with planner_present(theirs):
        output("release", "-c", config)
        assert (position(theirs), position(loop.settings.state_dir)) == ("released", "running")
    carry_over(loop.settings.state_dir, theirs)
    assert position(theirs) == "released"


def test_a_file_that_is_cut_short_before_its_manager_does_not_turn_to_the_simulated_cluster(tmp_path):
    config, nodes = tmp_path / "gpuplan.yaml", "nodes: [{name: node, gpus: 8}]\n"
    config.write_text(nodes + "slurm:\n")
    with planner_present(tmp_path / ".gpuplan"):
        Configuration(config).load()
        config.write_text(nodes)
        assert Configuration(config).load().managers == ("slurm",)
    assert Configuration(config).load().managers == ()
