"""Installations with names, in one MLflow store."""

import time

import pytest

from gpuplan.config.names import Names
from gpuplan.config.settings import Settings
from gpuplan.installation import open_installation
from gpuplan.model.errors import InputError
from gpuplan.model.units import DAY
from gpuplan.training.champions import load_models
from gpuplan.training.registry import Registry, prune_retrains
from gpuplan.training.tracking import experiment_runs, open_mlflow, prune_replans
from tests.compatibility.recorded import unpack
from tests.harness import write_config
from tests.installations import RUN_TIME, small_cluster
from tests.training.test_pruning import logged

pytestmark = pytest.mark.usefixtures("quick_training")


@pytest.mark.parametrize("name", ["Staging", "a b", "a'b", "-a", "a/b", "", "x" * 41])
def test_a_name_that_a_server_would_trip_over_is_refused(tmp_path, name):
    write_config(tmp_path, name=name)
    with pytest.raises(InputError, match=r"name: .*write it like eu-staging"):
        Settings.load(tmp_path / "gpuplan.yaml")


def test_pruning_spares_another_installation_and_artifacts_stay_in_the_folder(tmp_path):
    for name in (None, "staging"):
        with open_mlflow(small_cluster(tmp_path, name=name)) as client:
            logged(client, "replan", "a", name)
            registry = Registry(client, Names(name).model("demand", "real"))
            for _ in "12":
                registry.register(logged(client, "retrain", registry.name, name), 0, 1, {})
    staging, later = small_cluster(tmp_path, name="staging"), time.time() + 31 * DAY
    assert len(list((tmp_path / "mlflow" / "artifacts").rglob("note.txt"))) == 6
    assert prune_replans(staging, later) == prune_retrains(staging, later) == 1
    assert [Registry(client, f"gpuplan-{n}").versions() for n in ("demand", "staging-demand")] == [
        ["2", "1"],
        ["2"],
    ]
    assert len(list(experiment_runs(client, "gpuplan-replan"))) == 1


def test_naming_an_installation_of_release_0_1_is_reported_for_a_week_and_can_be_undone(tmp_path, clock):
    unnamed = Settings.load(unpack(tmp_path) / "simulated" / "gpuplan.yaml")

    def opened(name):
        with open_installation(unnamed.model_copy(update={"name": name}), clock) as installation:
            return load_models(installation).run_time.label, installation.renaming()

    label, renaming = opened("production")
    assert (label, renaming.former, "under gpuplan-*" in str(renaming)) == ("priors", Names(), True)
    clock.now += 6 * DAY
    assert opened("production") == (label, renaming)
    clock.now += 2 * DAY
    assert opened("production") == (label, None)
    assert opened(None)[0] == f"{RUN_TIME}/1"


def test_a_new_installation_with_a_name_has_not_been_renamed(tmp_path):
    for _ in "12":
        with open_installation(small_cluster(tmp_path, name="staging")) as installation:
            installation.journal.put("shadow", {"a": "cycle"})
            assert installation.renaming() is None
