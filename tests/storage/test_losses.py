"""A database file that was emptied or deleted is never taken for a new installation."""

import pytest

from gpuplan.model.errors import GpuplanError
from gpuplan.storage.database import open_database
from gpuplan.storage.journal import Journal
from tests.compatibility.probes import output, run
from tests.compatibility.recorded import unpack
from tests.installations import small_cluster

each_loss = pytest.mark.parametrize(
    "lose", [lambda path: path.write_bytes(b""), lambda path: path.unlink()], ids=["emptied", "deleted"]
)


@each_loss
def test_it_is_refused_by_a_process_that_has_it_open_and_by_the_next(tmp_path, lose):
    settings, refusal = small_cluster(tmp_path), r"gpuplan\.db: .*restore a backup"
    with open_database(settings) as engine:
        lose(tmp_path / "gpuplan.db")
        with pytest.raises(GpuplanError, match=refusal):
            Journal(engine).put("marks", {})
    with pytest.raises(GpuplanError, match=refusal), open_database(settings):
        pass


@each_loss
def test_the_refusal_names_the_backup_which_then_opens(tmp_path, lose):
    config = unpack(tmp_path) / "connected" / "gpuplan.yaml"
    database, backup = (config.parent / "state" / name for name in ("gpuplan.db", "gpuplan.schema-0001.db"))
    output("status", "-c", config)
    lose(database)
    for command in ("status", "compare"):
        result = run(command, "-c", config)
        assert (result.status, str(backup) in result.err) == (1, True)
    backup.replace(database)
    assert "Last cycle" in output("status", "-c", config)


@each_loss
def test_it_is_refused_in_a_folder_of_release_0_1(tmp_path, lose):
    folder = unpack(tmp_path) / "connected"
    lose(folder / "state" / "gpuplan.db")
    result = run("status", "-c", folder / "gpuplan.yaml")
    assert (result.status, "restore a backup" in result.err) == (1, True)
