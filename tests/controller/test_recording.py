"""Reading the accounting beside the cycles. tests/live has the same on a real Slurm."""

import pytest

from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.errors import OutageError
from gpuplan.model.units import HOUR, MINUTE
from gpuplan.training.champions import Models
from tests.controller.site import Manager


@pytest.fixture
def installation(site):
    settings = site.loop.settings
    on_slurm = type(settings).model_validate(site.document | {"kubernetes": None, "slurm": {}})
    with open_installation(on_slurm, site.clock) as installation:
        installation.observe()
        site.submit("job", hours=0.1, manager="slurm")
        for _ in range(2):
            commit(installation, Models())
        yield installation


def outcomes(installation):
    return installation.history.jobs()["outcome"].tolist()


def test_a_job_whose_record_is_on_its_way_is_not_taken_for_cancelled(site, installation):
    site.wait(HOUR)
    commit(installation, Models())
    assert outcomes(installation) == []
    installation.accounting.catch_up()
    assert outcomes(installation) == ["completed"]


def test_records_that_arrive_after_an_outage_replace_the_guess(site, installation, monkeypatch):
    def down(*_):
        raise OutageError("slurmdbd is down.")

    site.wait(10 * MINUTE)
    delayed, site.ended = site.ended, []
    with monkeypatch.context() as patch:
        patch.setattr(Manager, "ended_since", down)
        site.wait(HOUR)
        installation.accounting.catch_up()
        assert "Ended jobs will be read later. slurmdbd is down." in commit(installation, Models()).warnings
    site.wait(MINUTE)
    installation.accounting.catch_up()
    assert outcomes(installation) == ["cancelled"]

    site.ended = delayed
    site.wait(10 * MINUTE)
    installation.accounting.catch_up()
    assert outcomes(installation) == ["completed"]
