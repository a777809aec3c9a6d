import multiprocessing
import os
import shutil
import signal
import time

import pytest

from gpuplan.config.names import Names
from gpuplan.model.units import DAY
from gpuplan.storage.database import registry_lock
from gpuplan.training.registry import Registry, end_killed_runs, prune_retrains
from gpuplan.training.tracking import experiment_runs, open_mlflow, prune_replans, start_run
from tests.installations import small_cluster

pytestmark = pytest.mark.usefixtures("quick_training")


@pytest.fixture
def settings(tmp_path):
    return small_cluster(tmp_path)


def logged(client, flow, name, installation=None):
    with start_run(client, Names(installation).experiment(flow), name) as run:
        (run.folder / "note.txt").write_text(flow)
    return run


def test_old_runs_and_versions_go_with_their_files_but_not_what_a_rollback_needs(settings, monkeypatch):
    now = time.time()
    with open_mlflow(settings) as client:
        registry = Registry(client, "gpuplan-demand")
        for _ in "123456":
            registry.register(logged(client, "retrain", registry.name), 0, 1, {})
        for version in "124":
            registry.promote(version)
        client.set_registered_model_alias(registry.name, "audited", "5")
        *_, newest = (logged(client, "replan", name) for name in "abc")

        assert prune_replans(settings, now + 13 * DAY) == prune_retrains(settings, now + 29 * DAY) == 0
        monkeypatch.setattr("gpuplan.training.tracking.MOST_REPLANS", 1)
        assert prune_replans(settings, now) == 2
        assert client.list_artifacts(newest.id)
        assert prune_replans(settings, now + 15 * DAY) == 1
        assert prune_retrains(settings, now + 31 * DAY) == 2
        assert registry.versions() == ["6", "5", "4", "2"]
    assert [file.read_text() for file in settings.state_dir.rglob("note.txt")] == ["retrain"] * 4


def test_pruning_a_copy_spares_the_original_and_a_moved_folder_keeps_its_models(tmp_path):
    def notes(state_dir):
        return sorted(file.read_text() for file in state_dir.rglob("note.txt"))

    original, copy, moved = (tmp_path / name for name in ("a 50% folder", "copy", "moved"))
    with open_mlflow(small_cluster(original)) as client:
        for _ in "12":
            Registry(client, "model").register(logged(client, "retrain", "model"), 0, 1, {})
        logged(client, "replan", "a")
    shutil.copytree(original, copy)
    later = time.time() + 31 * DAY
    assert prune_replans(small_cluster(copy), later) == prune_retrains(small_cluster(copy), later) == 1
    assert (notes(original), notes(copy)) == (["replan", "retrain", "retrain"], ["retrain"])

    original.rename(moved)
    with open_mlflow(small_cluster(moved)) as client:
        version = client.get_model_version("model", "1")
        assert [file.path for file in client.list_artifacts(version.run_id)] == ["note.txt"]
        assert client.get_model_version_download_uri("model", "1").startswith(moved.as_uri())
        logged(client, "replan", "b")
    assert (len(notes(moved)), original.exists()) == (4, False)


def test_files_that_were_written_to_the_old_place_after_a_move_are_fetched(tmp_path):
    with open_mlflow(small_cluster(tmp_path / "old")) as client:
        run = logged(client, "retrain", "model")
    shutil.copytree(tmp_path / "old", tmp_path / "new", ignore=shutil.ignore_patterns(run.id))
    with open_mlflow(small_cluster(tmp_path / "new")) as client:
        shutil.rmtree(tmp_path / "old")
        assert [file.path for file in client.list_artifacts(run.id)] == ["note.txt"]


def test_a_retrains_run_is_marked_killed_once_its_process_has_died_and_not_before(settings):
    context = multiprocessing.get_context("fork")
    began = context.Event()

    def retrain():
        with registry_lock(settings), start_run(client, "gpuplan-retrain", "model"):
            began.set()
            signal.pause()

    def statuses():
        end_killed_runs(settings)
        return [run.status for run in experiment_runs(client, "gpuplan-retrain")]

    with open_mlflow(settings) as client:
        (process := context.Process(target=retrain, daemon=True)).start()
        assert began.wait(400)
        assert statuses() == ["RUNNING"]
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert statuses() == ["KILLED"]
