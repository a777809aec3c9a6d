import json
import re
from dataclasses import replace

import pytest
from rich.console import Console
from typer.testing import CliRunner

from gpuplan.cli.app import app
from gpuplan.controller.status.overview import read_job, read_status
from gpuplan.controller.status.shadow import compare_shadow
from gpuplan.controller.status.source import open_source
from gpuplan.controller.status.terminal import draw_job, draw_status
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.errors import InputError
from gpuplan.model.jobs import Attempt
from gpuplan.model.services import DemandSample
from gpuplan.model.units import HOUR, iso
from gpuplan.storage.state_folder import set_position
from gpuplan.training.champions import Models
from tests.installations import Clock, small_cluster
from tests.web.builders import NOW, cycle_on, job

WHOLE_NODE = {"node-0": 8}


def status(installation):
    return read_status(installation.settings, installation.clock())


def explain(installation, job_id):
    with open_source(installation.settings, installation.clock()) as source:
        return read_job(source, job_id)


def shown(drawing):
    console = Console(width=200, color_system=None)
    with console.capture() as captured:
        console.print(drawing)
    return captured.get()


def test_it_agrees_with_the_simulated_cluster(tmp_path):
    with open_installation(small_cluster(tmp_path), Clock()) as installation:
        commit(installation, Models())
        found, after = status(installation), installation.observe()
    assert (found.mode, found.synthetic, found.cycle) == ("apply", True, NOW)
    assert {j.id: j.nodes for j in found.jobs if j.nodes} == {a.job.id: a.nodes for a in after.running}
    waiting = [j for j in found.jobs if j.state == "waiting"]
    assert {j.id for j in waiting} == {j.id for j in after.waiting} != set()
    assert all(j.reason and not re.search(r"step \d", j.reason) for j in waiting)
    assert found.services[0].now.gpus == sum(after.holdings["chat"].values())


def test_a_waiting_job_starts_when_the_one_in_its_way_ends(installation):
    cycle_on(installation, running=[Attempt(job("a"), NOW - 30, WHOLE_NODE)], waiting=[job("b")])
    first, second = status(installation).jobs
    assert (first.state, second.state) == ("running", "waiting")
    assert NOW <= second.start.earliest < second.start.expected == first.end < second.start.latest


def test_reasons_give_times_and_leave_a_name_that_reads_like_a_step(installation):
    release = NOW - 60 + 8 * HOUR
    cycle_on(installation, waiting=[job("to step 3", earliest=release), job("b", after=("to step 3",))])
    assert f"may not start before {iso(release)}" in explain(installation, "to step 3").job.reason
    assert "job to step 3" in explain(installation, "b").job.reason


def test_a_pause_shows_at_once_and_then_nothing_is_said_to_start(installation):
    cycle_on(installation, waiting=[job("a")])
    set_position(installation.settings.state_dir, "paused")
    assert (status(installation).mode, status(installation).jobs[0].state) == ("paused", "starting")
    installation.clock.now += 60
    cycle_on(installation, waiting=[job("b")])
    detail = explain(installation, "b")
    assert (detail.job.state, detail.job.control, detail.job.nodes) == ("waiting", "shadow", {})
    assert "shadow: not done" in shown(draw_job(detail))


def test_a_refused_job_is_backed_off_with_the_reason(installation):
    cycle_on(installation, waiting=[job("a")], refusal="The node is not responding.")
    detail = explain(installation, "a")
    assert (detail.job.state, detail.job.backoff.until) == ("backed_off", NOW + 60)
    assert [(entry.action, entry.error) for entry in detail.audit] == [
        ("start", "The node is not responding.")
    ]


def test_a_withdrawn_job_no_longer_runs(installation):
    cycle_on(installation, running=[Attempt(job("a"), NOW - 30, WHOLE_NODE)], stuck={"a": "No such image."})
    withdrawn = explain(installation, "a").job
    assert (withdrawn.state, withdrawn.nodes) == ("backed_off", {})
    assert "No such image." in withdrawn.reason


def test_a_job_that_is_only_observed_says_so(installation):
    cycle_on(installation, waiting=[job("a", managed=False)])
    observed = explain(installation, "a").job
    assert (observed.state, observed.control) == ("waiting", "observed")
    assert "only observes" in observed.reason


def test_beside_an_applied_queue_the_rest_is_shown_in_shadow(installation):
    chat = {"name": "chat", "min_gpus": 1, "max_gpus": 8, "swap_cap": 2, "deployment": "serving/chat"}
    queues = [{"name": "pilot", "apply": True}, {"name": "main"}]
    settings = small_cluster(installation.settings.state_dir, kubernetes={}, services=[chat], queues=queues)
    mixed = replace(installation, settings=settings, origin="real")
    waiting = [job("a", 1, queue="pilot"), job("b", 1, queue="main")]
    demand = [DemandSample(NOW - 60 - step * HOUR / 2, "chat", 2) for step in range(1, 15 * 48)]
    cycle_on(mixed, waiting=waiting, holdings={"chat": {"node-0": 8}}, demand=demand)
    found = status(mixed)
    assert {j.id: j.control for j in found.jobs} == {"a": "apply", "b": "observed"}
    assert (found.services[0].control, found.services[0].now.p50) == ("shadow", pytest.approx(2, abs=0.5))
    assert any("No watchdog" in warning for warning in found.warnings)
    with open_source(settings, NOW) as source:
        assert [(j.id, j.would_start) for j in compare_shadow(source, 7).jobs] == [("b", NOW)]


def test_an_ended_job_is_found_and_an_unknown_id_gets_the_nearest(installation):
    ended = Attempt(job("slurm/4711"), NOW - 50, WHOLE_NODE, ended=NOW - 10, outcome="failed")
    cycle_on(installation, ended=[ended])
    found = explain(installation, "slurm/4711").job
    assert (found.state, found.outcome, found.end) == ("ended", "failed", NOW - 10)
    for typed in ("4711", "slurm/4712"):
        with pytest.raises(InputError, match="The nearest: 'slurm/4711'"):
            explain(installation, typed)


def test_users_text_stays_text(installation):
    name = "[/bold][red]x\x1b[2J"
    cycle_on(installation, waiting=[job(name, team=name), job("b", after=(name,))])
    for drawing in (draw_status(status(installation)), draw_job(explain(installation, name))):
        assert "[/bold][red]x?[2J" in shown(drawing)
        assert "\x1b" not in shown(drawing)


def test_before_the_first_cycle_it_says_so_and_creates_nothing(tmp_path):
    config = tmp_path / "gpuplan.yaml"
    config.write_text(small_cluster(tmp_path / "state").model_dump_json(exclude_unset=True))
    found = json.loads(CliRunner().invoke(app, ["status", "-c", str(config), "--json"]).stdout)
    assert (found["version"], found["cycle"], found["planner"]["alive"]) == (1, None, False)
    assert "No cycle has run yet" in found["warnings"][0]
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize(
    ("sliced", "pool", "gpus"),
    [
        (
            "g1@shard",
            {"gpu_resource": "shard", "gpu_share": 0.5},
            "8, offered as 24 GPUs and slices, of which",
        ),
        ("g2@shared4", {}, "12, offered as 24 GPUs and slices, of which"),
        ("g2", {}, "24, of which"),
    ],
)
def test_slices_and_shards_are_not_counted_as_whole_gpus(tmp_path, sliced, pool, gpus):
    nodes = [
        {"name": "cards", "names": ["g1"], "gpus": 8},
        {"name": "parts", "names": [sliced], "gpus": 16, "pool": "parts"},
    ]
    settings = small_cluster(tmp_path, nodes=nodes, pools=[{"name": "parts", **pool}], services=[])
    with open_installation(settings, Clock()) as installation:
        cycle_on(installation)
        assert re.search(f"GPUs +{gpus}", shown(draw_status(status(installation))))
