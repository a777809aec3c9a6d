import pytest

from gpuplan.controller.status.shadow import compare_shadow
from gpuplan.controller.status.source import open_source
from gpuplan.controller.status.terminal import shadow_tables
from gpuplan.model.errors import GpuplanError
from gpuplan.model.jobs import Attempt
from gpuplan.model.services import DemandSample
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.storage.database import writing
from gpuplan.storage.schema import holdings
from gpuplan.storage.state_folder import set_position
from tests.web.builders import NOW, cycle_on, job


def compare(installation):
    with open_source(installation.settings, installation.clock()) as source:
        return compare_shadow(source, days=7)


def test_the_real_wait_stands_beside_the_first_would_be_start(installation):
    set_position(installation.settings.state_dir, "paused")
    slow, quick, left = job("slow", 4, submitted=NOW), job("quick", 1, submitted=NOW + 60), job("left", 2)
    cycle_on(installation, waiting=[left, slow])
    installation.clock.now += HOUR
    running = [Attempt(slow, NOW + 40 * MINUTE, {"node-0": 4})]
    ended = [Attempt(quick, NOW + 65, {"node-0": 1}, ended=NOW + 600, outcome="completed")]
    cycle_on(installation, waiting=[left], running=running, ended=ended)
    compared = compare(installation)
    assert {j.id: (j.would_start, j.wait_seconds, j.would_wait_seconds) for j in compared.jobs} == {
        "slow": (NOW, 40 * MINUTE, 0),
        "left": (NOW, HOUR, 0),
        "quick": (None, 5, 5),
    }
    assert shadow_tables(compared)[1].rows[0] == ("left", "2", "60 min so far", "0 s")
    assert "optimistic" in compared.notes[0]


def test_a_service_could_lend_what_is_above_its_floor_and_would_miss_the_demand_above_it(installation):
    set_position(installation.settings.state_dir, "paused")
    noon = installation.clock.now = NOW - 60
    cycle_on(installation, waiting=[job("a", 1)], holdings={"chat": {"node-0": 6}})
    installation.clock.now += 30 * MINUTE
    demand = [DemandSample(noon, "chat", 1), DemandSample(noon + 15 * MINUTE, "chat", 20)]
    cycle_on(installation, holdings={"chat": {"node-0": 6}}, demand=demand)
    with writing(installation.engine) as connection:
        connection.execute(holdings.update().values(floor=2))
    (chat,) = compare(installation).services
    assert (chat.hours, chat.held_gpu_hours, chat.lendable_gpu_hours) == (0.5, 3, 2)
    # For a quarter of an hour it wanted all of its 8 GPUs.
    assert (chat.missed_by_floors_gpu_hours, chat.really_missed_gpu_hours) == (6 / 4, 2 / 4)


def test_with_no_shadow_period_there_is_nothing_to_compare(installation):
    cycle_on(installation, waiting=[job("a")])
    with pytest.raises(GpuplanError, match="No cycle ran in shadow mode"):
        compare(installation)
