import json

import pytest
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.config.settings import Settings
from gpuplan.ingest.demand import demand_table
from gpuplan.ingest.jobs import job_table
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt, JobSpec
from gpuplan.model.units import DAY, HOUR, iso
from gpuplan.reports.replay import run_replay
from gpuplan.simulation.loading import case_of_history, read_case
from gpuplan.simulation.metrics import replay_metrics
from gpuplan.storage.database import open_database
from gpuplan.storage.history import History
from tests.scheduler.builders import NOW, chat, cluster
from tests.simulation.builders import replayed, start_hours


def ran(name, submitted, gpus, hours, started=None, number=0, outcome="completed", **job):
    """Times are in hours from the start."""
    start = NOW + (submitted if started is None else started) * HOUR
    submission = JobSpec(name, gpus, submitted=NOW + submitted * HOUR, **job)
    return Attempt(submission, start, number=number, ended=start + hours * HOUR, outcome=outcome)


def own(*attempts, settings=None, hours=12):
    jobs = job_table(attempts, [], NOW)
    return case_of_history(settings or cluster(nodes=1), jobs, demand_table([]), NOW, NOW + hours * HOUR)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "80"})


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "gpuplan.yaml"
    path.write_text("nodes: [{name: node, count: 1, gpus: 8}]")
    return path


def test_imported_jobs_replay_with_no_folder_and_no_service(config, tmp_path):
    rows = [f"{i},{iso(NOW + i * HOUR)},{1 + i % 3},1800,a-long-team-name-{i % 7}" for i in range(24)]
    (tmp_path / "jobs.csv").write_text("\n".join(["id,submitted,gpus,run_seconds,team", *rows]))
    command("import", tmp_path / "jobs.csv", "-c", config)
    *lines, _report = command("replay", "-c", config, "--out", tmp_path / "out").stdout.splitlines()
    printed = " ".join(" ".join(lines).split())
    assert printed.startswith("In this replay, gpuplan tied with")
    assert "FIFO is good enough" in printed
    assert f"Replayed from {iso(NOW + 11.5 * HOUR)} to {iso(NOW + 23.5 * HOUR)}" in printed
    assert "too little to judge" in printed
    assert "Mean wait by job size" in printed
    assert "Mean wait by team" in printed
    assert printed.count("0.00 h") >= 3 * (3 + 7)
    assert max(map(len, lines)) <= 80
    assert '"displayModeBar": false' in (tmp_path / "out" / "report.html").read_text()


def test_with_nothing_imported_only_a_synthetic_history_will_do(config):
    with pytest.raises(InputError, match="no jobs have been imported"):
        read_case(None, config)
    with open_database(Settings.load(config)) as engine:
        History(engine, "synthetic").add_jobs(job_table([ran("a", 0, 1, 1), ran("b", 2400, 1, 1)], [], NOW))
    case = read_case(None, config)
    assert "synthetic" in case.notes[0]
    assert case.end - case.start == 28 * DAY
    with pytest.raises(InputError, match="--from is after the last job"):
        read_case(None, config, "2030-01-01T00:00Z")


@pytest.mark.parametrize("policy", ["fast", "perfect", "reactive", "night-window"])
def test_a_service_with_no_demand_keeps_its_peak(policy):
    case = own(ran("a", 0, 8, 3), ran("b", 0, 8, 3), settings=cluster(chat(max_gpus=8), nodes=2), hours=4)
    assert any("keeps its peak of 8 GPUs" in note for note in case.notes)
    assert {sum(held.nodes.values()) for held in replayed(case, policy).holdings["chat"]} == {8}


def test_jobs_that_can_never_fit_do_not_block_fifo():
    case = own(
        ran("huge", 0, 64, 1),
        ran("odd", 0, 12, 1),
        ran("thin", 0, 8, 1, gpus_per_node=1),
        ran("stray", 1, 8, 1, pools=("v100",)),
        ran("instant", 1, 16, 0),
        settings=cluster(nodes=2),
    )
    assert start_hours(replayed(case, "fifo")) == {"stray": 1, "instant": 2}
    assert set(start_hours(replayed(case))) == {"stray", "instant"}
    assert "Left out: 3 jobs of 8, 12, 64 GPUs" in case.notes[1]
    assert "1 job whose pool is not configured (v100)" in case.notes[2]


def test_a_reused_id_is_another_job_and_a_requeued_attempt_is_not():
    case = own(
        ran("7", 0, 1, 1, outcome="preempted"),
        ran("7", 1, 1, 2, number=1),
        ran("7", 2, 1, 4),
        ran("8", 3, 1, 1),
    )
    trace = replayed(case, "fifo")
    assert start_hours(trace) == {"7": 0, "7#2": 2, "8": 3}
    assert replay_metrics(trace).batch_gpu_hours == 2 + 4 + 1


@pytest.mark.parametrize("policy", ["fifo", "backfill", "fast", "perfect"])
def test_the_replay_begins_with_what_was_really_under_way(policy):
    case = own(
        ran("running", -3, 8, 5), ran("waiting", -1, 8, 1, started=2), ran("new", 2.5, 8, 1, started=3)
    )
    trace = replayed(case, policy)
    assert start_hours(trace) == {"running": -3, "waiting": 2, "new": 3}
    assert (replay_metrics(trace).batch_gpu_hours, replay_metrics(trace).mean_wait_hours) == (8 * 4, 0.5)


@pytest.mark.parametrize(("really_late", "warnings"), [(0, 0), (1.5, 1), (6, 1)])
def test_a_gain_smaller_than_the_simulators_error_is_flagged_once(really_late, warnings, tmp_path):
    # In order of submission, waits are 0, 1 and 5 hours. With the short job first, they are 1, 2 and 0.
    jobs = [("first", 0, 1, 0), ("long", 0, 4, 1), ("short", 0, 1, 5)]
    attempts = [
        ran(name, at, 8, hours, started + really_late, priority=50 if name == "short" else 1)
        for name, at, hours, started in jobs
    ]
    found = run_replay(own(*attempts), tmp_path, ["perfect"])
    fidelity = json.loads((tmp_path / "summary.json").read_text())["fidelity"]
    assert fidelity["real_mean_wait_hours"] == pytest.approx(2 + really_late)
    assert fidelity["error_hours"] == pytest.approx(really_late)
    assert "The cluster is contended" in found.findings[0]
    assert " ".join([*found.conclusion.caveats, *found.findings]).count("do not rely on") == warnings


@pytest.mark.parametrize(("gpus", "hours", "share"), [(16, 1, 0.8), (16, 0.01, 0.16 / 4.16), (64, 1, 0)])
def test_fifo_is_not_good_enough_if_much_work_fits_only_in_lent_gpus(gpus, hours, share, tmp_path):
    settings = cluster(chat(min_gpus=0), nodes=2)
    case = own(ran("small", 0, 4, 1), ran("large", 0, gpus, hours), settings=settings, hours=1)
    verdict, *others = run_replay(case, tmp_path, ["fifo"]).findings
    assert case.left_to_lending == pytest.approx(share)
    assert ("FIFO is good enough" in verdict) == (share < 0.05)
    assert ("80% of the GPU-hours" in verdict) == (share == 0.8)
    assert f"{gpus * hours / (gpus * hours + 4):.1%} of the GPU-hours" in " ".join(others)


@pytest.mark.parametrize(("gpus", "cause"), [(4, "beside the services' peaks"), (64, "on the idle cluster")])
def test_when_no_job_fits_the_error_says_why(gpus, cause):
    with pytest.raises(InputError, match=cause):
        own(ran("a", 0, gpus, 1), settings=cluster(chat()))


@pytest.mark.parametrize(
    ("start", "end", "flag"), [(NOW - 2 * DAY, None, "--from"), (None, NOW + 2 * DAY, "--until")]
)
def test_a_period_far_beyond_the_history_is_refused(start, end, flag):
    jobs = job_table([ran("a", 0, 1, 1), ran("b", 5, 1, 1)], [], NOW)
    with pytest.raises(InputError, match=f"{flag} is over a day.*{iso(NOW + 5 * HOUR)}.*leave it out"):
        case_of_history(cluster(), jobs, demand_table([]), start, end)


def test_an_unwritable_file_is_refused_before_the_replay(tmp_path):
    (tmp_path / "summary.json").write_text("earlier")
    (tmp_path / "report.html").mkdir()
    with pytest.raises(InputError, match=r"report\.html cannot be written"):
        run_replay(own(ran("a", 0, 1, 1)), tmp_path, ["fifo"], lambda *_: pytest.fail("The replay began."))
    assert (tmp_path / "summary.json").read_text() == "earlier"


def test_a_file_that_becomes_unwritable_during_the_replay_is_named(tmp_path):
    def block(*_):
        (tmp_path / "forecasts.csv").mkdir(exist_ok=True)

    with pytest.raises(InputError, match=r"forecasts\.csv cannot be written"):
        run_replay(own(ran("a", 0, 1, 1), hours=1), tmp_path, ["fifo"], block)
