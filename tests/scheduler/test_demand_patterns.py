"""Synthetic demand, through the forecaster and the cycle, step after step."""

import numpy as np
import pandas as pd
import pytest

from gpuplan.forecast.demand.model import forecast
from gpuplan.ingest.jobs import to_times
from gpuplan.model.checker import violations
from gpuplan.model.units import DAY, HOUR, MINUTE, WEEK
from gpuplan.scheduler.cycle import cycle
from gpuplan.scheduler.state import SchedulerState
from tests.forecast.demand.builders import STEP, at, table
from tests.scheduler.builders import NOW, Scene, chat, cluster, scaled


def holdings_with_a_backlog(service, samples, start, steps, held):
    """Each job ends within its step and another waits, so whatever the service can spare is taken."""
    settings, state, nodes, holdings = cluster(service), SchedulerState(), {"node-0": held}, []
    for now in start + np.arange(steps) * STEP:
        scene = Scene(settings)
        scene.holdings["chat"] = nodes
        scene.demand["chat"] = forecast(None, samples, settings.services[0], now, STEP)
        for n in range(8):
            scene.waits(f"{len(holdings)}-{n}", gpus=1, hours=0.2, waited=(NOW - now) / HOUR)
        decision = cycle(*scene.inputs(now), state, publish=True)
        assert violations(decision.drawing.problem, decision.drawing.plan) == []
        state, nodes = decision.state, scaled(decision).get("chat", nodes)
        holdings.append(sum(nodes.values()))
    return holdings


@pytest.mark.parametrize("level", [3.5, 4.0])
def test_jitter_causes_no_swaps(level):
    times = np.arange(NOW - 2 * WEEK, NOW + DAY, MINUTE)
    samples = table(times, level + np.random.default_rng(0).uniform(-0.3, 0.3, len(times)))
    (held,) = set(holdings_with_a_backlog(chat(), samples, NOW, steps=16, held=8))
    assert level + 0.3 <= held < 8


@pytest.mark.parametrize(
    ("midnight", "opening"),
    [
        ("2026-03-29T00:00+01:00", "2026-03-29T09:00+02:00"),
        ("2026-10-25T00:00+02:00", "2026-10-25T09:00+01:00"),
    ],
)
def test_both_clock_change_days_plan_normally_with_the_peak_at_its_local_time(midnight, opening):
    start, night_steps = at(midnight), round((at(opening) - at(midnight)) / STEP)
    times = np.arange(start - 3 * WEEK, start + DAY, STEP)
    local_hours = to_times(pd.Series(times)).dt.tz_convert("Europe/Berlin").dt.hour
    samples = table(times, np.where(local_hours.between(9, 16), 5.0, 1.0))
    held = holdings_with_a_backlog(chat(time_zone="Europe/Berlin"), samples, start, night_steps + 2, held=8)
    assert max(held[:night_steps]) <= 2
    assert min(held[night_steps:]) >= 5
