"""Replanning, step after step, on a cluster where everything goes as forecast."""

import random
from dataclasses import replace

import numpy as np
import pytest

from gpuplan.model.forecasts import DemandForecast, Forecasts, SurvivalCurve
from gpuplan.model.jobs import JobSpec
from gpuplan.model.snapshot import StartJob
from gpuplan.model.units import HOUR, iso
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.state import SchedulerState
from gpuplan.simulation.cluster import SimulatedCluster
from tests.scheduler.builders import NOW, chat, cluster

STEP = HOUR / 2


def planned_starts(settings, jobs, demand):
    """For each job, every step that any of 48 replans gave as its start, and the one in which it started."""
    simulated, curves = SimulatedCluster(settings), {}
    for job, steps in jobs:
        simulated.submit(job, steps * STEP)
        curves[job.id] = SurvivalCurve.log_normal((steps - 0.5) * STEP, 0.05)
    forecast = DemandForecast.certain(NOW, STEP, np.resize(np.array(demand, dtype=float), 400))
    state, starts = SchedulerState(), {job.id: set() for job, _ in jobs}
    for step in range(48):
        snapshot = simulated.observe(NOW + step * STEP)
        decision = cycle(settings, snapshot, Forecasts(curves, {"chat": forecast}), state, publish=True)
        simulated.apply(decision.actions)
        state = decision.state
        for entry in decision.drawing.plan.jobs:
            if entry.start:
                starts[entry.id].add(step + entry.start)
        for action in decision.actions:
            if isinstance(action, StartJob):
                starts[action.job_id].add(step)
    return starts


def backlog(seed):
    """Jobs of every size and age, whose order by urgency would change as they wait."""
    rng = random.Random(seed)
    ages = sorted((rng.uniform(0, 5) * HOUR for _ in range(20)), reverse=True)
    return [
        (JobSpec(f"job-{n}", rng.choice([1, 2, 3, 4, 6, 8, 16]), submitted=NOW - age), rng.randint(1, 12))
        for n, age in enumerate(ages)
    ]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("services", [[], [chat(swap_cap=4)]], ids=["jobs", "lending"])
def test_with_nothing_new_no_planned_start_moves(seed, services):
    starts = planned_starts(cluster(*services, nodes=3), backlog(seed), demand=[2] * 16 + [8] * 32)
    assert {job: sorted(steps) for job, steps in starts.items() if len(steps) > 1} == {}
    assert sum(max(steps, default=0) > 0 for steps in starts.values()) > 5


@pytest.mark.parametrize("seed", range(5))
def test_nor_does_one_move_under_quotas_dependencies_and_maintenance(seed):
    window = {"name": "w", "start": iso(NOW + 9 * HOUR), "end": iso(NOW + 11 * HOUR), "nodes": ["node-0"]}
    settings = cluster(nodes=3, teams=[{"name": "nlp", "quota": 8}], maintenance=[window])
    jobs = [
        (replace(job, team="nlp" * (n % 2), after=(f"job-{n - 3}",) * (n % 4 == 3)), steps)
        for n, (job, steps) in enumerate(backlog(seed))
    ]
    starts = planned_starts(settings, jobs, demand=[0])
    assert {job: sorted(steps) for job, steps in starts.items() if len(steps) > 1} == {}
    assert sum(max(steps, default=0) > 0 for steps in starts.values()) > 5
