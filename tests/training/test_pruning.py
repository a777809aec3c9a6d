import time

import pytest

from gpuplan.model.units import DAY
from gpuplan.training.registry import Registry, prune_retrains
from gpuplan.training.tracking import open_mlflow, prune_replans, start_run
from tests.installations import small_cluster

pytestmark = pytest.mark.usefixtures("quick_training")


@pytest.fixture
def settings(tmp_path):
    return small_cluster(tmp_path)


def logged(client, experiment, name):
    with start_run(client, experiment, name) as run:
        (run.folder / "note.txt").write_text(experiment)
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
