from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuplan.controller.writer import commit
from gpuplan.forecast.boosting import lightgbm
from gpuplan.forecast.run_time.model import RunTimeModel
from gpuplan.installation import open_installation
from gpuplan.model.snapshot import ScaleService, StartJob
from gpuplan.model.units import HOUR
from gpuplan.simulation.persistent_cluster import PersistentCluster
from gpuplan.storage.audit import read_audit
from gpuplan.training.champions import ChosenModel, Models


def started(committed):
    return [action.job_id for action in committed.actions if isinstance(action, StartJob)]


def running(installation):
    return {attempt.job.id for attempt in installation.observe().running}


def test_only_the_current_step_is_committed(installation):
    committed = commit(installation, Models())
    now = {job.id for job in committed.plan.jobs if job.start == 0}
    assert now == set(started(committed)) == running(installation)
    assert 0 < len(now) < len(committed.plan.jobs)
    assert installation.journal.last_cycle("apply").plan == committed.plan
    logged = read_audit(installation.engine)
    assert [entry.subject for entry in logged if entry.action == "start"] == started(committed)
    assert all(entry.applied for entry in logged)


def test_an_intent_that_was_never_applied_loses_no_job(installation, monkeypatch):
    def die(cluster, actions):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(PersistentCluster, "apply", die)
        with pytest.raises(KeyboardInterrupt):
            commit(installation, Models())
    intents = [entry for entry in read_audit(installation.engine) if entry.action == "start"]
    assert {entry.applied for entry in intents} == {None}
    assert {entry.subject for entry in intents} <= {job.id for job in installation.observe().waiting}
    assert started(commit(installation, Models()))


def test_two_writers_at_once_start_no_job_twice(installation, clock):
    def write(_):
        with open_installation(installation.settings, clock) as own:
            return started(commit(own, Models()))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(write, range(2))
    assert sorted(first + second) == sorted(running(installation))
    assert first or second


def test_the_swap_cap_holds_across_commits_in_one_step(installation, clock):
    # At noon the service wants far more than one GPU, but may gain only two in a step.
    installation.observe()
    installation.cluster.apply([ScaleService("chat", {"node-2": 1})])
    for _ in range(4):
        commit(installation, Models())
        clock.now += 60
    assert sum(installation.observe().holdings["chat"].values()) == 1 + 2


def test_jobs_that_end_enter_the_history_once(installation, clock):
    first = set(started(commit(installation, Models())))
    for _ in range(3):
        clock.now += 30 * HOUR
        commit(installation, Models())
    stored = installation.history.jobs()["id"]
    assert stored.is_unique
    assert first & set(stored) == first - running(installation) != set()


def test_a_model_that_loads_but_cannot_forecast_gives_way_to_the_priors(installation):
    one_feature = lightgbm.train({"verbose": -1}, lightgbm.Dataset(np.zeros((9, 1)), np.zeros(9)), 1)
    committed = commit(installation, Models(ChosenModel(RunTimeModel(one_feature), "misfit")))
    assert started(committed)
    assert any("so the priors did" in warning for warning in committed.warnings)
