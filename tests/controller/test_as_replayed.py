"""The live controller and a replay are given the same events, and must take the same actions."""

from contextlib import closing
from dataclasses import replace

import pytest

from gpuplan import installation as installation_module
from gpuplan.controller.loop import EventLoop
from gpuplan.controller.solving import note_answer_due, propose, step_ahead
from gpuplan.controller.writer import commit
from gpuplan.ingest.demand import samples
from gpuplan.ingest.jobs import job_specs
from gpuplan.installation import open_installation
from gpuplan.integrations.interface import ClusterRecords
from gpuplan.model.snapshot import ScaleService, StartJob, StopJob
from gpuplan.model.units import HOUR
from gpuplan.simulation.cluster import SimulatedCluster
from gpuplan.simulation.forecasters import Oracle
from gpuplan.simulation.policies import POLICIES
from gpuplan.simulation.replay import simulate
from gpuplan.training.champions import Models
from tests.installations import Clock, config_of
from tests.scheduler.builders import NOW, chat, cluster
from tests.simulation.builders import written_case

# Id, submitted, GPUs and run time, with times in hours.
JOBS = [
    ("long", 0, 8, 60),
    ("first", 0.1, 2, 0.7),
    ("borrower", 0.2, 4, 20),
    ("queued", 0.3, 2, 0.3),
    ("after-the-solve", 0.99, 1, 0.4),
    ("in-the-surge", 1.3, 1, 0.5),
    *((f"wide-{number}", 2.1, 8, 0.4) for number in range(3)),
]
USUAL_DEMAND, SURGE = [(-1, 2)], [(1.2, 6), (1.6, 2)]


@pytest.fixture
def applied(monkeypatch):
    """Each action that any simulated cluster is given, with its time and its reason."""
    log, apply = [], SimulatedCluster.apply

    def logged(cluster, actions):
        log.extend(((cluster.state.now - NOW) / HOUR, action, action.reason) for action in actions)
        apply(cluster, actions)
        return ()

    monkeypatch.setattr(SimulatedCluster, "apply", logged)
    return log


class CaseCluster(SimulatedCluster):
    """A case's events, behind the interface that the controller has to any cluster."""

    def __init__(self, case):
        super().__init__(case.settings)
        self.report_demand(samples(case.demand))
        for job, seconds in zip(job_specs(case.arrivals), case.arrivals["run_seconds"], strict=True):
            self.submit(job, seconds)

    def records(self, marks):
        return ClusterRecords((), ())


def run_live(case, config, cluster, with_milp):
    """The loop polls at each event until it has seen its own actions. The rest is what `replan` does."""
    settings, clock, wake = case.settings, Clock(case.start), case.end
    with closing(EventLoop(config, clock)) as loop, open_installation(settings, clock) as installation:
        while clock.now < case.end:
            while committed := loop.tick():
                wake = committed.wake
            next_step = settings.step_start(clock.now) + settings.step_seconds
            if with_milp and clock.now == settings.step_start(clock.now):
                commit(installation, Models())
            event = min(cluster.next_event(), wake, next_step)
            if with_milp and clock.now < next_step - settings.solve_lead_seconds <= event:
                clock.now = next_step - settings.solve_lead_seconds
                note_answer_due(installation, step_ahead(settings, clock.now))
                assert not propose(installation, Models(), next_step).warning
            clock.now = event


@pytest.mark.usefixtures("no_champions")
@pytest.mark.parametrize("policy", ["fast", "full"])
def test_the_controller_and_a_replay_take_the_same_actions(request, tmp_path, monkeypatch, applied, policy):
    if policy == "full":
        request.getfixturevalue("reluctant_heuristic")
    planning = {"horizon_hours": 4, "time_limit_seconds": 30}
    settings = cluster(chat(max_gpus=6, warmup_minutes=5), nodes=2, planning=planning, state_dir=tmp_path)
    case = written_case(settings, 4, JOBS, USUAL_DEMAND + SURGE)
    case = replace(case, jobs=case.jobs.assign(checkpointable=case.jobs["id"].isin(["long", "borrower"])))
    unforeseen = replace(case, demand=case.demand.head(1))

    simulate(case, POLICIES[policy].policy(case), Oracle(unforeseen))
    replayed = applied.copy()
    applied.clear()

    live, oracle = CaseCluster(case), Oracle(unforeseen)
    monkeypatch.setattr(installation_module, "PersistentCluster", lambda _: live)
    monkeypatch.setattr(Models, "forecast", lambda _, installation, snapshot: oracle.forecasts(snapshot, ()))
    run_live(case, config_of(settings, tmp_path), live, with_milp=policy == "full")

    assert applied == replayed
    assert {type(action) for _, action, _ in applied} == {StartJob, StopJob, ScaleService}
    assert any("saturated" in reason.text for _, _, reason in applied)
    assert any(reason.by == "milp" for _, _, reason in applied) == (policy == "full")
