import json
from collections import Counter
from statistics import mean, median

import pytest

from gpuplan.model.units import DAY, HOUR
from gpuplan.simulation.incidents import YEAR, RandomFailures
from gpuplan.simulation.sizing import BASELINE, PLANNER, SizingOption, SizingTargets, run_trial, trials
from gpuplan.simulation.sizing.assumptions import DEFAULT_REPAIR_HOURS, Assumptions, read_failures
from tests.scheduler.builders import NOW, chat, cluster
from tests.simulation.builders import written_case

NODES = [f"node-{n}" for n in range(2000)]


def test_nodes_fail_at_the_stated_rate_and_are_down_for_the_stated_time():
    outages = RandomFailures(per_node_year=5, repair_hours=24).outages(NODES, NOW, NOW + YEAR)
    new = [outage for outage in outages if outage.start > NOW]
    assert len(new) / len(NODES) == pytest.approx(5 * 365 / 370, rel=0.03)
    assert {round(outage.end - outage.start) for outage in new} == {DAY}


def test_as_many_nodes_are_down_at_the_start_as_later():
    # A failure in each 36.5 days up, and as long to repair.
    outages = RandomFailures(10, 36.5 * 24).outages(NODES, NOW, NOW + 100 * DAY)
    for time in (NOW, NOW + 20 * DAY, NOW + 99 * DAY):
        assert sum(o.start <= time < o.end for o in outages) / len(NODES) == pytest.approx(0.5, abs=0.04)


def test_the_seed_and_the_period_decide_the_failures():
    def days(seed, start):
        return [o.start - start for o in RandomFailures(5, 1, seed).outages(NODES[:9], start, start + YEAR)]

    assert days(0, NOW) == days(0, NOW)
    assert days(0, NOW) != days(1, NOW)
    assert days(0, NOW)[0] != pytest.approx(days(0, NOW + DAY)[0])


def test_the_same_nodes_fail_under_both_policies_and_on_every_size(monkeypatch):
    seen, measure = [], trials._measure
    monkeypatch.setattr(trials, "_measure", lambda case, t: seen.append(set(t.outages)) or measure(case, t))
    case = written_case(cluster(chat(), nodes=3), 6, [("job", 0, 8, 5)], [(0, 4)])
    for policy, nodes in [(BASELINE, 3), (PLANNER, 3), (BASELINE, 5)]:
        option = SizingOption(policy, {"node": nodes})
        run_trial(case, SizingTargets(1, None, {}), option, Assumptions(failures=RandomFailures(4000, 2)))
    baseline, planner, larger = seen
    assert baseline == planner == {outage for outage in larger if outage.node < "node-3"} != larger
    assert baseline


def test_the_stated_figures_are_those_of_the_real_faults(reference_data):
    events = json.loads((reference_data / "data" / "faults" / "infinitehbd.json").read_text())
    servers, days = 400, 348
    # A server with a second fault during its first is down once, until both have ended.
    faults, since, hours = Counter(), {}, []
    for event in sorted(events, key=lambda event: event["event_time"]):
        node, time = event["node_id"], event["event_time"] * DAY
        faults[node] += 1 if event["event_type"] == "fault_start" else -1
        since.setdefault(node, time)
        if not faults[node]:
            hours.append((time - since.pop(node)) / HOUR)
    down = sum(hours) / 24 / (servers * days)
    rate = len(hours) / (servers * days * (1 - down) / 365)
    assert not since
    assert round(mean(hours)) == DEFAULT_REPAIR_HOURS
    assert RandomFailures(rate, mean(hours)).share_down == pytest.approx(down)
    stated = " ".join(read_failures.__doc__.split())
    for figure in (
        f"{len(events) // 2} faults",
        f"{len(hours)} outages",
        f"{rate:.2f} times",
        f"{mean(hours):.0f} h on average",
        f"{median(hours):.0f} h at the median",
        f"down, {down:.1%}",
    ):
        assert figure in stated
