from dataclasses import replace

import pytest

from gpuplan.model.units import DAY, WEEK
from gpuplan.simulation.synthetic.jobs import synthetic_jobs
from gpuplan.training.learners import run_time_learner
from gpuplan.training.registry import Champion
from gpuplan.training.retraining import hold_trial
from tests.installations import MONDAY_NOON, small_cluster

pytestmark = pytest.mark.usefixtures("quick_training")


@pytest.mark.parametrize(
    ("candidate", "champion", "winner", "warns"),
    [
        (3, 4, "priors", True),
        (2, 4, "priors", True),
        (1, 4, "candidate", False),
        (1.5, 1, "champion", False),
    ],
)
def test_a_candidate_must_beat_the_champion_and_the_priors(candidate, champion, winner, warns, tmp_path):
    jobs = synthetic_jobs(small_cluster(tmp_path), MONDAY_NOON - 2 * WEEK, MONDAY_NOON)
    # Each model stands for its own loss, and the priors' is 2.
    learner = replace(
        run_time_learner(jobs, "synthetic"),
        train=lambda now: candidate,
        backtest=lambda model, start, end: model or 2,
        metrics=lambda loss: {"loss": loss},
        score=lambda loss: None,
    )
    trial = hold_trial(learner, Champion("1", MONDAY_NOON - 10 * DAY, 1000, champion))
    assert trial.winner == winner
    assert ("rollback run-time --to priors" in "".join(trial.warnings("run-time"))) == warns
