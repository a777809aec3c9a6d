import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from gpuplan.controller.writer import commit
from gpuplan.forecast.run_time.model import RunTimeModel
from gpuplan.model.directives import DemandEvent, Directive
from gpuplan.model.units import DAY, WEEK
from gpuplan.storage.directives import add_directive
from gpuplan.storage.history import History
from gpuplan.training.champions import ChosenModel, load_models
from gpuplan.training.learners import read_learner, read_learners, run_time_learner
from gpuplan.training.registry import Champion, Registry
from gpuplan.training.retraining import hold_trial, retrain_model
from gpuplan.training.rollback import roll_back
from gpuplan.training.tracking import open_mlflow, tracking_uri
from tests.installations import DEMAND, MONDAY_NOON, RUN_TIME, learner_at

pytestmark = pytest.mark.usefixtures("quick_training")

PLAIN_MLFLOW = """
import sys, mlflow, pandas as pd
mlflow.set_tracking_uri(sys.argv[1])
jobs = {"id": ["a", "b"], "submitted": "2026-03-02T12:00Z", "gpus": 1, "run_seconds": [60, None]}
demand = {"time": pd.date_range("2026-02-01", periods=999, freq="30min"), "service": "chat", "gpus": 3}
for name, table in zip(sys.argv[2:], [jobs, demand]):
    forecast = mlflow.pyfunc.load_model(f"models:/{name}@champion").predict(pd.DataFrame(table))
    print(forecast.head(1).to_json(orient="records", date_format="iso"))
"""


@pytest.fixture
def installation(with_champions):
    return with_champions


def champion_of(installation):
    with open_mlflow(installation.settings) as client:
        return Registry(client, RUN_TIME).champion(RunTimeModel.load)


def test_mlflow_shows_the_trial_the_plots_and_the_fingerprint(installation):
    with open_mlflow(installation.settings) as client:
        run = client.get_run(client.get_model_version_by_alias(RUN_TIME, "champion").run_id)
        artifacts = {artifact.path for artifact in client.list_artifacts(run.info.run_id)}
    assert run.data.metrics["loss"] < run.data.metrics["priors.loss"]
    assert run.data.metrics["log_error"] < run.data.metrics["log_error_of_last_three"]
    assert run.data.params["fingerprint"] == read_learners(installation)[0].fingerprint()
    assert {"calibration.svg", "importance.svg", "error-by-team.svg", "error-by-kind.json"} <= artifacts


def test_champions_load_with_plain_mlflow_and_hold_no_pickle(installation, tmp_path):
    state_dir = installation.settings.state_dir
    command = [sys.executable, "-c", PLAIN_MLFLOW, tracking_uri(state_dir), RUN_TIME, DEMAND]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout
    [job], [step] = map(json.loads, printed.splitlines())
    assert job["id"] == "b"
    assert 0 < job["p50_seconds"] < job["p90_seconds"]
    assert step["p50"] == pytest.approx(3, abs=0.5)
    assert not [path for path in state_dir.rglob("*") if path.suffix in (".pkl", ".pickle")]


def test_a_registered_model_imports_only_the_stable_module(trained):
    scripts = list(trained.rglob("model/*.py"))
    assert len(scripts) == 2
    for script in scripts:
        imports = [line for line in map(str.strip, script.read_text().splitlines()) if "import " in line]
        assert [line for line in imports if "gpuplan" in line] == ["from gpuplan.pyfunc import Forecaster"]


def test_demand_is_learned_and_judged_with_the_events_that_were_announced(installation):
    def forecast():
        learner = read_learner(installation, "demand")
        return learner.backtest(None, MONDAY_NOON - DAY, MONDAY_NOON)["p50"].max()

    assert forecast() < 100
    event = DemandEvent("announce", "chat", MONDAY_NOON - DAY / 2, MONDAY_NOON, gpus=100)
    add_directive(installation.engine, Directive(1, event, MONDAY_NOON - DAY, "ops"))
    assert forecast() > 100


def test_a_champion_is_never_judged_on_what_it_was_trained_on(installation):
    champion = champion_of(installation)
    trial = hold_trial(learner_at(installation, MONDAY_NOON + 4 * DAY), champion)
    # The candidate learns from the first two of the four new days, and both are judged on the other two.
    assert trial.start == pytest.approx(champion.trained_until + 2 * DAY, abs=DAY / 8)
    assert trial.scores["candidate"]["jobs"] == trial.scores["champion"]["jobs"] > 0


def test_with_nothing_new_the_champion_stays(installation):
    result = retrain_model(installation.settings, read_learners(installation)[0])
    assert (result.version, result.promoted) == ("2", False)
    assert champion_of(installation).version == "1"


def test_a_worse_candidate_is_registered_but_not_promoted(installation):
    untrained = replace(learner_at(installation, MONDAY_NOON + WEEK), train=lambda now: RunTimeModel())
    result = retrain_model(installation.settings, untrained)
    assert (result.version, result.promoted) == ("2", False)
    assert result.reason.endswith("less probability than the champion")
    assert champion_of(installation).version == "1"


def test_a_better_candidate_is_promoted_with_all_the_history(installation):
    learner = learner_at(installation, MONDAY_NOON + 4 * WEEK)
    assert retrain_model(installation.settings, learner).promoted
    champion = champion_of(installation)
    assert (champion.version, champion.trained_until) == ("2", learner.known_at)
    assert champion.model.parameters() == learner.train(learner.known_at).parameters()


def test_the_summary_puts_every_rival_in_plain_words(installation):
    result = retrain_model(installation.settings, learner_at(installation, MONDAY_NOON + WEEK))
    verdict, window, *rivals = result.summary().splitlines()
    assert verdict.endswith("probability than the champion.")
    assert re.fullmatch(r"  Tried on the \d+ jobs since 2026-03-\S+:", window)
    names = [line.partition("off by a factor of")[0].strip() for line in rivals]
    assert names == ["candidate", "priors", "champion", "last three jobs", "median of all"]


def test_the_outcome_names_the_run_of_its_own_version(installation):
    result = retrain_model(installation.settings, learner_at(installation, MONDAY_NOON))
    with open_mlflow(installation.settings) as client:
        experiment = client.get_experiment_by_name("gpuplan-retrain")
        assert result.run == (experiment.experiment_id, client.get_model_version(RUN_TIME, "2").run_id)


def test_a_tie_leaves_the_champion(installation):
    untrained = replace(learner_at(installation, MONDAY_NOON), train=lambda now: RunTimeModel())
    assert not hold_trial(untrained, Champion("1", MONDAY_NOON - 2 * WEEK, 1000, RunTimeModel())).promote


@pytest.mark.parametrize("jobs", [1, 5])
def test_a_handful_of_jobs_makes_no_champion(installation, jobs):
    few = learner_at(installation, MONDAY_NOON).table.head(jobs)
    result = retrain_model(installation.settings, run_time_learner(few, "real"))
    assert (result.promoted, result.reason) == (False, "there is too little history to judge it")


def test_an_imported_history_is_learned_alone_and_under_its_own_name(installation):
    imported = learner_at(installation, MONDAY_NOON).table.head(100).assign(team="imported")
    History(installation.engine, "real").add_jobs(imported)
    jobs, demand = read_learners(installation)
    assert (jobs.origin, set(jobs.table["team"]), len(jobs.table)) == ("real", {"imported"}, 100)
    models = load_models(installation)
    assert (models.run_time.label, models.demand.label) == ("priors", f"{DEMAND}/1")
    assert demand.origin == "synthetic"


def test_a_first_import_and_then_an_older_one_each_give_a_champion_that_has_seen_it(installation):
    jobs = learner_at(installation, MONDAY_NOON).table
    for version, export in enumerate([jobs.tail(len(jobs) * 2 // 3), jobs], start=1):
        History(installation.engine, "real").add_jobs(export)
        assert retrain_model(installation.settings, read_learners(installation)[0]).promoted
        assert load_models(installation).run_time.label == f"gpuplan-run-time/{version}"


def test_the_priors_need_a_warning_only_until_they_have_won_a_trial(installation):
    learner = replace(learner_at(installation, MONDAY_NOON), origin="real", train=lambda now: RunTimeModel())
    History(installation.engine, "real").add_jobs(learner.table)
    assert "gpuplan-run-time has no champion yet" in load_models(installation).run_time.warning
    assert not retrain_model(installation.settings, learner).promoted
    assert load_models(installation).run_time == ChosenModel(None, "priors", warning=None)


def test_a_running_process_sees_an_mlflow_folder_that_was_restored(installation, tmp_path):
    folder = installation.settings.state_dir / "mlflow"
    backup = shutil.copytree(folder, tmp_path / "backup")
    roll_back(installation, "run-time")
    assert load_models(installation).run_time.label == "priors"
    folder.rename(tmp_path / "moved away")
    shutil.copytree(backup, folder)
    assert load_models(installation).run_time.label == f"{RUN_TIME}/1"


def test_a_broken_champion_gives_way_to_the_priors_until_it_is_replaced(installation):
    for booster in installation.settings.state_dir.rglob("run-time.booster.txt"):
        booster.write_text("damaged")
    models = load_models(installation)
    [warning] = models.warnings
    assert f"{RUN_TIME} version 1 cannot be loaded" in warning
    assert (models.run_time.label, models.demand.label) == ("priors", f"{DEMAND}/1")
    assert commit(installation, models).actions

    assert retrain_model(installation.settings, read_learners(installation)[0]).promoted
    assert not load_models(installation).warnings
