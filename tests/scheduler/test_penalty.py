import pytest

from gpuplan.model.snapshot import ServiceUsage
from gpuplan.scheduler.service_targets import effective_penalty, record_step
from tests.scheduler.builders import chat, cluster

SETTINGS = cluster(chat())


def penalty_after(*spells):
    records = {}
    for steps, unmet in spells:
        for _ in range(steps):
            records = record_step(SETTINGS, records, {"chat": ServiceUsage(wanted=4, unmet=unmet)})
    return effective_penalty(SETTINGS.services[0], records)


def test_the_default_target_starts_at_four():
    assert penalty_after() == pytest.approx(4)


def test_shortfall_raises_the_penalty_and_a_good_week_brings_it_back():
    assert penalty_after((3, 1.0)) > 1.4 * penalty_after()
    assert penalty_after((3, 1.0), (336, 0.0)) < 0.8 * penalty_after()


def test_the_penalty_is_clamped_both_ways():
    assert penalty_after((500, 4.0)) == pytest.approx(256)
    assert penalty_after((5000, 0.0)) == pytest.approx(2)
