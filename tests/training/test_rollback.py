from dataclasses import replace

import pytest

from gpuplan.forecast.run_time.model import RunTimeModel
from gpuplan.model.errors import InputError
from gpuplan.model.units import WEEK
from gpuplan.storage.audit import actor, read_audit
from gpuplan.training.champions import ChosenModel, load_models
from gpuplan.training.learners import read_learners
from gpuplan.training.registry import Champion, Registry
from gpuplan.training.retraining import hold_trial, retrain_model
from gpuplan.training.rollback import roll_back
from gpuplan.training.tracking import open_mlflow
from tests.installations import DEMAND, MONDAY_NOON, RUN_TIME, learner_at

pytestmark = pytest.mark.usefixtures("quick_training")


def in_use(installation):
    return load_models(installation).run_time.version


def test_each_rollback_goes_one_champion_further_back(with_champions):
    settings = with_champions.settings
    with open_mlflow(settings) as client:
        first = client.get_model_version(RUN_TIME, "1")
        for _ in "23":
            client.create_model_version(
                RUN_TIME, first.source, first.run_id, {k: v for k, v in first.tags.items() if k != "replaced"}
            )
        Registry(client, RUN_TIME).promote("3")
    assert "from version 3 to version 1" in roll_back(with_champions, "run-time")
    assert in_use(with_champions) == "1"
    assert "from version 1 to the priors" in roll_back(with_champions, "run-time")
    models = load_models(with_champions)
    assert (models.run_time, models.demand.label) == (
        ChosenModel(None, "priors", warning=None),
        f"{DEMAND}/1",
    )
    with pytest.raises(InputError, match="the priors already forecast"):
        roll_back(with_champions, "run-time")
    roll_back(with_champions, "run-time", to="2")
    assert in_use(with_champions) == "2"


def test_an_unknown_or_damaged_version_is_refused(with_champions):
    with pytest.raises(InputError, match=r"has no version '7'\. Give --to one of: 1, priors"):
        roll_back(with_champions, "run-time", to="7")
    roll_back(with_champions, "run-time")
    for booster in with_champions.settings.state_dir.rglob("run-time.booster.txt"):
        booster.write_text("damaged")
    with pytest.raises(InputError, match="version 1 cannot be loaded"):
        roll_back(with_champions, "run-time", to="1")
    assert load_models(with_champions).run_time == ChosenModel()


def test_only_a_win_on_new_history_ends_a_rollback(with_champions):
    settings = with_champions.settings
    roll_back(with_champions, "run-time")
    again = retrain_model(settings, read_learners(with_champions)[0])
    assert not again.promoted
    assert "the rollback stands" in again.reason
    assert load_models(with_champions).run_time == ChosenModel()

    assert retrain_model(settings, learner_at(with_champions, MONDAY_NOON + WEEK)).promoted
    assert in_use(with_champions) == "3"
    with open_mlflow(settings) as client:
        assert Registry(client, RUN_TIME).rolled_back_at() is None


def test_an_older_import_does_not_unseat_a_champion_that_was_rolled_back_to(installation):
    learner = learner_at(installation, MONDAY_NOON)
    outgrown = Champion("1", MONDAY_NOON, 100, RunTimeModel())
    model = learner.train(MONDAY_NOON - WEEK)
    learner = replace(learner, train=lambda now: model)
    assert hold_trial(learner, outgrown).promote
    assert not hold_trial(learner, outgrown, rolled_back_at=MONDAY_NOON).promote


def test_a_rollback_is_logged_with_who_did_it(with_champions):
    roll_back(with_champions, "run-time")
    [record] = read_audit(with_champions.engine, subject=RUN_TIME)
    assert (record.action, record.actor) == ("rollback", actor())
    assert record.reason == f"{RUN_TIME} went from version 1 to the priors."
