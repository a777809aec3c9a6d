"""The overview reads a digest of the cycle, and shows what the whole cycle would have."""

import json

import numpy as np
import pytest

from gpuplan.controller.status.dashboard import read_dashboard
from gpuplan.controller.status.overview import status_of
from gpuplan.controller.status.source import StatusSource
from gpuplan.model.units import HOUR
from gpuplan.storage import cycles
from gpuplan.storage.database import writing
from gpuplan.storage.schema import latest
from tests.web.builders import NOW, cycle_on, job
from tests.web.test_api import client_of

KINDS = ("training", "quantization", None)


@pytest.fixture(autouse=True)
def short_digests(monkeypatch):
    monkeypatch.setattr(cycles, "DIGEST_JOBS", 6)
    monkeypatch.setattr(cycles, "DIGEST_WARNINGS", 2)


def queue_of(installation, count):
    """Each job misses its deadline, which is a warning, and the last stands for 1,000 more."""
    jobs = [
        job(f"{n:03}", 2 + n % 2, kind=KINDS[n % 3], limit_seconds=(1 + n % 4) * HOUR, deadline=NOW + 60)
        for n in range(count)
    ]
    waiting = [job("never", 64), *jobs]
    cycle_on(installation, waiting=waiting, unlisted={jobs[-1].id: 1000})


def test_the_digest_gives_the_same_counts_first_jobs_and_chart(installation):
    queue_of(installation, 60)
    source = StatusSource(installation.settings, installation.engine, NOW)
    whole, brief = status_of(source), status_of(source.in_brief)
    assert len(brief.jobs) == 6 + sum(job.state == "starting" for job in whole.jobs) < len(whole.jobs)
    assert brief.jobs == whole.jobs[: len(brief.jobs)]
    assert dict(brief, jobs=(), warnings=()) == dict(whole, jobs=(), warnings=())
    drawn, from_digest = (read_dashboard(each).layout for each in (source, source.in_brief))
    assert np.array_equal(drawn.grid.kind, from_digest.grid.kind)
    assert (drawn.is_crowded, from_digest.is_crowded) == (False, True)


def test_the_digest_does_not_grow_with_the_queue(installation):
    sizes = []
    for count in (100, 400):
        queue_of(installation, count)
        sizes.append([len(json.dumps(installation.journal.get(name))) for name in ("apply digest", "apply")])
    digest_growth, state_growth = np.divide(sizes[1], sizes[0])
    assert digest_growth < 1.05 and state_growth > 3


def test_the_overview_needs_the_whole_cycle_only_to_name_every_job(installation):
    queue_of(installation, 60)
    client, planned = client_of(installation), installation.journal.last_cycle("apply").plan.jobs
    by_gpu = client.get("/?by=gpu").text
    assert all(f"<title>{each.id} (" in by_gpu for each in planned)
    installation.journal.put("apply", "unreadable")
    assert "The plan, by pool" in client.get("/").text


def test_a_cycle_that_was_stored_without_a_digest_shows_the_same(installation):
    queue_of(installation, 60)
    client = client_of(installation)
    page = client.get("/").raise_for_status().text
    with writing(installation.engine) as connection:
        assert connection.execute(latest.delete().filter_by(name="apply digest")).rowcount == 1
    assert client.get("/").text == page
