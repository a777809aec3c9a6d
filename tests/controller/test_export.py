"""The cluster as a problem file: on the simulated cluster, and on snapshots that a file cannot hold."""

import shutil
import time
from collections import Counter
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import gpuplan
from gpuplan.cli.app import app
from gpuplan.config import problem_file
from gpuplan.controller.export import export_context, export_installation
from gpuplan.controller.writer import commit
from gpuplan.installation import open_installation
from gpuplan.model.cluster import Maintenance, fair_weights, node_of
from gpuplan.model.snapshot import PendingPod, ServiceState
from gpuplan.model.units import HOUR, iso
from gpuplan.scheduler.context import SchedulingContext
from gpuplan.scheduler.state import SchedulerState, TeamUsage
from gpuplan.training.champions import Models
from tests.installations import config_of, small_cluster
from tests.scheduler.builders import NOW, Scene, chat, cluster


def context_of(scene, state=None, **changes):
    settings, snapshot, forecasts = scene.inputs()
    return SchedulingContext(
        settings, replace(snapshot, **changes), forecasts, state or SchedulerState(), scene.parameters
    )


def exported(scene, state=None, **changes):
    """The problem, its jobs by id, and its notes but the first. It must plan."""
    problem, notes = export_context(context_of(scene, state, **changes))
    gpuplan.plan(problem)
    return problem, {job.id: job for job in problem.jobs}, notes[1:]


def test_the_simulated_cluster_is_exported_as_it_stands(tmp_path, clock):
    window = {"name": "firmware", "start": iso(clock.now + HOUR), "end": iso(clock.now + 2 * HOUR)}
    settings = small_cluster(
        tmp_path, teams=[{"name": "research", "quota": 6}], maintenance=[window | {"nodes": ["node-1"]}]
    )
    with open_installation(settings, clock) as installation:
        commit(installation, Models())
        before, stored = installation.observe(), (tmp_path / "simulated-cluster.json").read_bytes()
        problem, notes = export_installation(installation, Models())
    assert (tmp_path / "simulated-cluster.json").read_bytes() == stored
    assert "synthetic, at 2026-03-02T12:01:00Z. Step 0 began at 2026-03-02T12:00:00Z" in notes[0]

    def counted(holding):
        return dict(Counter(map(node_of, holding)))

    assert before.running and before.waiting
    running = {job.id: counted(job.holding) for job in problem.jobs if job.holding}
    assert running == {attempt.job.id: attempt.nodes for attempt in before.running}
    assert [job.id for job in problem.jobs if not job.holding] == [job.id for job in before.waiting]
    assert counted(problem.services[0].holding) == before.holdings["chat"]
    assert (problem.teams[0].name, problem.teams[0].quota) == ("research", 6)
    # From 13:01 to 14:01 touches the steps that begin at 13:00, 13:30 and 14:00.
    assert [(w.name, w.start, w.end, w.nodes) for w in problem.maintenance] == [
        ("firmware", 2, 5, ("node-1",))
    ]
    problem_file.save_problem(problem, tmp_path / "now.yaml", notes)
    assert gpuplan.load_problem(tmp_path / "now.yaml").to_dict() == problem_file.to_document(problem)
    for mode in ("fast", "fifo"):
        assert len(gpuplan.plan(problem, mode).jobs) > len(running)


def test_the_command_writes_a_file_with_the_operators_directives(tmp_path, empty_mlflow, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = small_cluster(shutil.copytree(empty_mlflow, tmp_path / "state"), simulation={"job_load": 3})
    config = config_of(settings, tmp_path)

    def run(*arguments):
        result = CliRunner().invoke(app, [*arguments, "-c", str(config)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    with open_installation(settings) as installation:
        commit(installation, Models())
    before = gpuplan.export_problem(config)
    # The largest jobs are the last that a directive's own cycle could start.
    *_, held, raised = sorted((job for job in before.jobs if not job.holding), key=lambda job: job.gpus)
    run("hold", held.id)
    run("priority", raised.id, "77")
    run("drain", "node-2", "--from", iso(time.time() + 6 * HOUR), "--hours", "1")
    run("announce", "chat", "--hours", "48", "--gpus", "8")
    printed = " ".join(run("export").split())

    after = gpuplan.load_problem("gpuplan-problem.yaml")
    priorities = {job.id: job.priority for job in after.jobs}
    assert (priorities[raised.id], held.id in priorities) == (77, False)
    assert [window.nodes for window in after.maintenance] == [("node-2",)]
    assert min(before.services[0].demand) < min(after.services[0].demand)
    assert f"Left out, as held or not planned (see `gpuplan explain`): job {held.id}." in printed
    assert (tmp_path / "gpuplan-problem.yaml").read_text().startswith("# The simulated cluster")
    with pytest.raises(gpuplan.InputError, match="is the configuration"):
        run("export", "--out", "gpuplan.yaml")


def test_run_times_are_medians_and_demand_is_the_floor():
    scene = Scene(cluster(chat(), nodes=2)).serves("chat", {"node-1": 2}, [2, 2, 5])
    scene.runs("old", {"node-0": 4}, hours=5, age=2).waits("new", 8, hours=3, earliest=NOW + 0.75 * HOUR)
    problem, jobs, notes = exported(scene)
    assert (jobs["old"].hours, jobs["new"].hours) == pytest.approx((3, 3), rel=0.02)
    assert (jobs["new"].release_step, problem.services[0].demand[:4], notes) == (2, (2, 2, 5, 5), ())


def test_a_stop_costs_what_it_would_live():
    scene = Scene(cluster()).runs(
        "old", {"node-0": 4}, 9, age=5, checkpointable=True, checkpoint_interval_seconds=2 * HOUR
    )
    assert exported(scene)[1]["old"].lost_hours == 2


def test_a_job_asks_for_the_fewest_gpus_that_its_model_fits_on():
    big = {"params_b": 13, "variant": "full", "tokens": 1e9}
    scene = Scene(cluster(pools=[{"gpu_type": "A100"}]))
    scene.waits("big", 1, hours=10, max_gpus=8, kind="training", description=big)
    assert (fewest := context_of(scene).fewest_gpus(scene.waiting[0], "default")) == 4
    job = exported(scene)[1]["big"]
    assert (job.sizes(), job.hours) == ([fewest, 8], pytest.approx(10 / 1.8**2, rel=0.02))


def test_a_team_that_is_not_configured_changes_no_fair_share():
    scene = Scene(cluster(teams=[{"name": "red"}, {"name": "blue", "share": 3}]))
    state = SchedulerState(usage=TeamUsage(NOW, {"red": 90, "blue": 10}, {}))
    problem, *_ = exported(scene.waits("job", 1, 1, team="guest"), state)
    assert fair_weights(problem.teams) == pytest.approx(context_of(scene, state).weights | {"guest": 1})


def test_names_of_what_is_gone_are_dropped_and_jobs_that_need_it_are_noted():
    scene = Scene(
        cluster(chat(pool="b"), nodes=[{"name": n, "count": 1, "gpus": 8, "pool": n} for n in "ab"])
    )
    scene.serves("chat", {}, [1]).runs("old", {"a-0": 4}, 1, pools=("gone",), gpus_per_node=3, max_gpus=2)
    scene.waits("either", 1, 1, nodes=("a-0", "b-0"), after=("ended", "old"), deadline=NOW - 9 * HOUR)
    scene.waits("stranded", 1, 1, nodes=("b-0",)).waits("next", 1, 1, after=("stranded",))
    scene.waits("egg", 1, 1, after=("hen",)).waits("hen", 1, 1, after=("egg",))
    scene.waits("elsewhere", 1, 1, pools=("b",)).waits("odd", 1, 1, team="t" * 300)
    windows = [
        Maintenance("w", NOW + start * HOUR, NOW + end * HOUR, nodes)
        for start, end, nodes in [(-3, -1, ("a-0",)), (5, 6, ("b-0",)), (9, 1e9, ("a-0", "b-0"))]
    ]
    problem, jobs, notes = exported(scene, nodes=scene.settings.cluster_nodes()[:1], maintenance=windows)
    assert list(jobs) == ["old", "either", "elsewhere"]
    assert (jobs["either"].nodes, jobs["either"].after, jobs["either"].deadline_step) == (
        ("a-0",),
        ("old",),
        0,
    )
    assert [(window.start, window.nodes) for window in problem.maintenance] == [(18, ("a-0",))]
    assert notes == (
        "Left out, as each needs a node that is not up: job stranded.",
        "Left out, as a name or a figure is beyond a problem file's limits: job odd.",
        "Left out, as each waits for a job that is left out: jobs next, egg and hen.",
        "Left out, as no node of its pool is up: service chat.",
    )


def test_an_attempt_that_is_going_holds_its_gpus_for_one_step_beside_its_next():
    scene = Scene(cluster()).runs("job", {"node-0": 8}, 9, age=1).waits("job", 8, 9)
    problem, jobs, _ = exported(scene, running=[replace(scene.running[0], terminating=True)])
    assert (len(jobs["job#2"].holding), gpuplan.plan(problem).start_of("job")) == (8, 1)


def test_what_a_manager_adds_is_noted():
    scene = Scene(
        cluster(chat(min_gpus=0, max_gpus=16, swap_cap=16, replica_gpus=16, kind="LeaderWorkerSet"), nodes=3)
    )
    scene.serves("chat", {"node-0": 8, "node-1": 8}, [16]).waits("theirs", 1, 1, managed=False)
    problem, _, notes = exported(
        scene.limit("MaxJobs of 2", 2, ["theirs"]),
        services={"chat": ServiceState(16, pod_gpus=8)},
        unlisted={"theirs": 900},
        pending=[PendingPod("pod", 8, frozenset({"node-2"}))],
    )
    assert gpuplan.plan(problem).to_frame(by="service")["unmet"].sum() == 0
    assert notes == (
        "A replica of chat spans nodes. Here each of its pods counts as one.",
        "Planned like the rest, though not gpuplan's to start: job theirs.",
        "Left out: 900 later tasks of long arrays.",
        "Left out: the cluster manager's own limits (MaxJobs of 2).",
        "Left out: 1 pending pod that gpuplan does not manage.",
    )


def test_a_queue_too_long_for_a_file_loses_its_end():
    scene = Scene(cluster(step_minutes=5, planning={"horizon_hours": 72}))
    for number in range(2400):
        scene.waits(f"job-{number}", 1, 1, max_gpus=8)
    problem, notes = export_context(context_of(scene))
    assert len(problem.jobs) == problem_file.MOST_CELLS // (864 * 4) == 2314
    assert notes[1].startswith("Left out, as a problem file has no room for more: jobs job-2314, ")


def test_a_cluster_with_no_node_up_is_refused():
    with pytest.raises(gpuplan.GpuplanError, match="No node of the cluster is up"):
        export_context(context_of(Scene(cluster()), nodes=()))
