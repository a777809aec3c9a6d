import pytest
import yaml

from gpuplan.controller.doctor import run_checks
from gpuplan.ingest.capacity_advice import capacity_advice
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from tests.ingest.series_files import CHAT, read_text, settings_with, timed

RATES = timed("time,rps", 10, 20, 40)


@pytest.fixture
def settings(tmp_path):
    return settings_with(CHAT).model_copy(update={"state_dir": tmp_path / "state"})


@pytest.fixture
def history(settings, tmp_path):
    with open_database(settings) as engine:

        def holding(*texts, **changes):
            history = History(engine, "real", settings_with(CHAT | changes).services)
            for text in texts:
                history.add_demand(read_text(tmp_path, text).table)
            return history

        yield holding


def suggested(history):
    (advice,) = capacity_advice(history.demand_as_stored(), history.services)
    return yaml.safe_load(advice.fix.partition("\n\n")[2])


def test_rates_are_unused_until_a_capacity_is_set_and_then_follow_it(history):
    unset = history(timed("time,rps,replicas", "10,1", "20,1"))
    assert (len(unset.demand()), unset.has_demand(), unset.last_demand()) == (0, False, {})
    for capacity, gpus in ((10, [2, 4]), (20, [1, 2])):
        known = history(replica_requests_per_second=capacity)
        assert (known.demand()["gpus"].tolist(), known.has_demand()) == (gpus, True)
        assert not list(capacity_advice(known.demand_as_stored(), known.services))


def test_replicas_alone_are_demand(history):
    assert history(timed("time,replicas", 1, 3)).demand()["gpus"].tolist() == [2, 6]


def test_with_only_rates_the_peak_gives_a_lower_bound(history):
    assert suggested(history(RATES)) == {"replica_requests_per_second": 10}


def test_replicas_beside_the_rate_give_what_one_served(history):
    text = timed("time,tokens_per_second,replicas", "500,1", "3000,2", "4500,3")
    assert suggested(history(text)) == {"replica_tokens_per_second": 1500}


def test_stored_gpus_give_what_one_replica_served(history):
    stored = history(timed("time,gpus", 4, 4, every=61), timed("time,rps", 50, 50, 50))
    assert suggested(stored) == {"replica_requests_per_second": 25}


def test_the_entry_for_an_unknown_service_is_valid_settings(history):
    (entry,) = suggested(history(timed("time,service,rps,replicas", *["007,30,3"] * 3)))
    (service,) = settings_with(entry).services
    assert (service.name, service.max_gpus, service.replica_requests_per_second) == ("007", 3, 10)


def test_a_peak_far_from_max_gpus_is_questioned(history):
    stored = history(RATES, replica_requests_per_second=36_000)
    (advice,) = capacity_advice(stored.demand_as_stored(), stored.services)
    assert "counts or rates" in advice.fix


def test_the_doctor_reports_rates_that_lack_a_capacity(history, settings):
    history(RATES)
    warning = dict(run_checks(settings))["Database"][-1]
    assert warning.level == "warning"
    assert "replica_requests_per_second: 10" in warning.fix
