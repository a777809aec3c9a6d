import pandas as pd
import pytest

from gpuplan.ingest.jobs import to_instants
from gpuplan.model.errors import InputError
from gpuplan.model.units import HOUR, iso
from gpuplan.reports.replay import write_allocations
from gpuplan.simulation.incidents import inject
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.simulation.policies import POLICIES
from tests.scheduler.builders import NOW, chat, cluster
from tests.simulation.builders import replayed, written_case

pytestmark = pytest.mark.usefixtures("quick_training")


def at(hours):
    return iso(NOW + hours * HOUR)


def served_case(hours=5):
    jobs = [("a", 0, 8, 2), ("b", 0, 4, 3), ("c", 1.2, 2, 0.5), ("d", 2.1, 8, 0.5)]
    demand = [(step / 2, 4) for step in range(-96, 2 * hours)]
    return written_case(cluster(chat(min_gpus=2, max_gpus=8, swap_cap=4), nodes=3), hours, jobs, demand)


def test_a_job_on_a_failed_node_loses_its_work_and_runs_again():
    case = inject(written_case(cluster(nodes=1), 8, [("a", 0, 8, 3)]), [f"node-0,{at(1.25)},45m"])
    trace = replayed(case, "fifo")
    assert [((a.started - NOW) / HOUR, (a.ended - NOW) / HOUR) for a in trace.attempts] == [(0, 1.25), (2, 5)]
    found = replay_metrics(trace)
    assert (found.lost_gpu_hours, found.batch_gpu_hours, found.mean_wait_hours) == (10, 24, 2)


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_outlives_the_loss_of_each_node_and_then_of_all(policy, tmp_path):
    outages = {"node-0": (0.7, 2.2), "node-1": (1.4, 2.2), "node-2": (1.1, 2.6)}
    failures = [f"{node},{at(start)},{end - start:.1f}h" for node, (start, end) in outages.items()]
    trace = replayed(inject(served_case(), failures), policy)
    write_allocations(trace, tmp_path / "allocations.csv")
    rows = pd.read_csv(tmp_path / "allocations.csv")
    for node, (start, end) in outages.items():
        assert rows[(rows["node"] == node) & (rows["start"] < at(end)) & (rows["end"] > at(start))].empty
    found = replay_metrics(trace)
    assert found.lost_gpu_hours > 0
    assert found.services["chat"].worst_five_minutes == pytest.approx(4 / 8)
    assert found.services["chat"].longest_shortfall_minutes >= 47.9
    assert sum(trace.holdings["chat"][-1].nodes.values()) >= 4


def test_a_spike_multiplies_demand_from_its_start_to_its_end():
    case = written_case(cluster(chat()), 4, [("a", 0, 1, 1)], [(0, 2), (1, 3), (3, 1)])
    demand = inject(case, spikes=[f"chat,{at(0.5)},1h,2"]).demand
    hours = (to_instants(demand["time"]) - NOW) / HOUR
    assert list(zip(hours, demand["gpus"], strict=True)) == [(0, 2), (0.5, 4), (1, 6), (1.5, 3), (3, 1)]


def lending_case():
    # With under a week of demand the service would keep its peak, whatever it foresaw.
    demand = [(step / 2, 4) for step in range(-9 * 48, 8)]
    jobs = [(f"job-{i}", i / 10, 1, 1.2) for i in range(34)]
    return written_case(cluster(chat(min_gpus=2, swap_cap=4), nodes=2), 3.5, jobs, demand)


@pytest.mark.parametrize("policy", ["fast", "full"])
def test_a_spike_stops_lending_before_any_forecast_has_seen_it(policy):
    def lent(trace):
        return [a for a in trace.attempts if 2.2 * HOUR < a.started - NOW < 2.5 * HOUR]

    def held(trace):
        return sum([h for h in trace.holdings["chat"] if h.since < NOW + 2.5 * HOUR][-1].nodes.values())

    calm = replayed(lending_case(), policy)
    spiked = replayed(inject(lending_case(), spikes=[f"chat,{at(2.2)},1h,2"]), policy)
    assert lent(calm)
    assert not lent(spiked)
    assert held(spiked) > held(calm)


def test_nothing_is_decided_on_an_incident_before_it_shows():
    def early(trace):
        starts = [(a.job.id, a.started, a.nodes) for a in trace.attempts if a.started < NOW + 2.5 * HOUR]
        return sorted(starts), [held for held in trace.holdings["chat"] if held.since < NOW + 2.5 * HOUR]

    case = lending_case()
    calm = replayed(case)
    hit = replayed(inject(case, [f"node-0,{at(2.5)},1h"], [f"chat,{at(2.5)},2h,3"]))
    _, holdings = early(calm)
    assert sum(holdings[-1].nodes.values()) < 8
    assert early(hit) == early(calm)
    assert replay_metrics(hit).unmet_demand > replay_metrics(calm).unmet_demand


@pytest.mark.parametrize(
    ("failures", "spikes", "message"),
    [
        (["node-0"], [], "is not NODE,TIME,DURATION"),
        ([f"node-7,{at(1)},1h"], [], "The nodes are node-0 to node-2"),
        ([f"node-0,{at(9)},1h"], [], "outside the replay"),
        ([f"node-0,{at(1)},90"], [], "is not a duration"),
        ([f"node-0,{at(1)},0h"], [], "is not a duration"),
        ([], [f"talk,{at(1)},1h,2"], "Choose from chat"),
        ([], [f"chat,{at(1)},1h,nan"], "must be a number above 0"),
        ([], ["chat,noon,1h,2"], "is not a time"),
    ],
)
def test_a_bad_incident_says_how_to_fix_it(failures, spikes, message):
    with pytest.raises(InputError, match=message):
        inject(served_case(), failures, spikes)
