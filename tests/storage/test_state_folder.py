"""The files and addresses that hold an installation's state, when something is wrong with them."""

import pytest

from gpuplan.config.connections import DatabaseSettings, MlflowSettings
from gpuplan.config.documents import validate
from gpuplan.model.errors import GpuplanError, InputError
from gpuplan.storage.database import open_database
from gpuplan.storage.state_folder import (
    as_ever_applied,
    beat,
    last_beat,
    note_applied,
    position,
    set_position,
)
from tests.installations import small_cluster


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "gpuplan.db").write_text("not a database " * 100)
    with (
        pytest.raises(GpuplanError, match=r"gpuplan\.db.*restore a backup"),
        open_database(small_cluster(tmp_path)),
    ):
        pass
    assert (tmp_path / "gpuplan.db").read_text() == "not a database " * 100


def test_a_file_cannot_be_the_state_folder(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(GpuplanError, match="Choose a writable folder"),
        open_database(small_cluster(tmp_path / "file")),
    ):
        pass


@pytest.mark.parametrize(
    ("section", "url", "fix"),
    [
        (DatabaseSettings, "postgresql://me:s3cret@db/gpuplan", "set PGPASSWORD"),
        (DatabaseSettings, "postgresql://me@db/gpuplan?password=s3cret", "set PGPASSWORD"),
        (DatabaseSettings, "postgresql://me:s3cret/x@db/gpuplan", "write it like"),
        (DatabaseSettings, "mysql://me:s3cret@db/gpuplan", "write it like"),
        (DatabaseSettings, "postgresql://me@db", "names no database"),
        (MlflowSettings, "https://me:s3cret@mlflow", "in the environment"),
        (MlflowSettings, "mlflow:5000", "write it like"),
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(section, url, fix):
    with pytest.raises(InputError, match=fix) as error:
        validate(section, {"url": url}, "gpuplan.yaml")
    assert "s3cret" not in str(error.value)


def test_the_switch_stays_where_it_is_put_and_a_damaged_one_pauses(tmp_path):
    assert position(tmp_path) == "running"
    set_position(tmp_path, "released")
    assert position(tmp_path) == "released"
    (tmp_path / "switch.json").write_text("{")
    assert position(tmp_path) == "paused"


def test_a_queue_that_was_once_applied_keeps_its_control(tmp_path):
    def on_slurm(*queues):
        return small_cluster(tmp_path, services=[], slurm={}, queues=queues)

    note_applied(on_slurm({"name": "ranked", "apply": True}, {"name": "gone", "apply": True}))
    ever = as_ever_applied(on_slurm({"name": "ranked", "control": "priority"}, {"name": "never"}))
    assert (ever.ranked_queues, ever.held_queues) == ({"ranked"}, {"gone"})


def test_each_heartbeat_is_its_own(tmp_path):
    beat(tmp_path, "planner")
    assert last_beat(tmp_path, "planner") > 0
    assert last_beat(tmp_path, "watchdog") is None
